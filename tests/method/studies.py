"""Overrides that shorten the built-in pipeline to a few steps, and comparisons of its runs."""

import torch
from pandas.testing import assert_frame_equal

import sweep
from fsaug.models.storage import load_tensors
from fsaug.studies import load_study

TINY = [
    "seeds=[0]",
    "stages.classifier.params={steps: 40, evaluate_every: 20, batch_size: 16}",
    "stages.reference.params.images=24",
    "stages.gan.params={steps: 30, evaluate_every: 10, batch_size: 4}",
    "stages.gan.params.architecture={g_width: 32, d_width: 2, z_dim: 4}",
    "stages.finetune.params={steps: 6, evaluate_every: 3, batch_size: 4, p_ada: 0.3}",
    "stages.samples.params={per_class: 10, held_out: 4}",
    "stages.head.params={epochs: 10, views: 2}",
    "report.figures=null",
]
SHARED_PROCESS = [
    f"stages.{stage}.resources={{pack: 4, shared_process: true}}" for stage in ("finetune", "head")
]
FILES = {"classifier": "classifier.pt", "gan": "gan.pt", "finetune": "gan.pt", "head": "head.pt"}
RUN_SPECIFIC_COLUMNS = ["dir", "seconds", "attempts", "environment"]


def run_quickstart(out, overrides, source=None):
    results = sweep.run(load_study("quickstart", [*TINY, *overrides], data=source), out, quiet=True)
    assert results.ok
    return results


def assert_same_trials(first, second, ignored_columns=()):
    frames = (
        results.trials.drop(columns=[*RUN_SPECIFIC_COLUMNS, *ignored_columns])
        for results in (first, second)
    )
    assert_frame_equal(*frames, check_exact=True)


def assert_same_weights(first, second):
    for one, other in zip(first.trials.itertuples(), second.trials.itertuples(), strict=True):
        if name := FILES.get(one.stage):
            assert has_same_weights(one.dir / name, other.dir / name)


def has_same_weights(first, second):
    first, second = (load_tensors(path) for path in (first, second))
    first, second = first.get("weights", first), second.get("weights", second)
    return first.keys() == second.keys() and all(torch.equal(first[n], second[n]) for n in first)
