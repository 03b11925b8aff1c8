"""Run each paper preset for two steps, with its full-size networks and real images."""

import pytest

import sweep
from fsaug.studies import load_study

SHORT_RUN = [
    "seeds=[0]",
    "resources={cpus: 1, memory: 4G}",
    "stages.split.params.targets=2",
    "stages.supports.across.k=[2]",
    "stages.classifier.params={steps: 2, batch_size: 4, holdout: 0.001}",
    "stages.reference.params.images=8",
    "stages.gan.params={steps: 2, batch_size: 4}",
    "stages.finetune.params={steps: 2, batch_size: 4, dfm: all, gfm: linear, gamma: 100}",
    "stages.finetune.variants.method.gan-semi.space.alpha={grid: [5]}",
    "stages.samples.params={per_class: 2, held_out: 2}",
    "stages.head.params={epochs: 2, views: 1}",
    "stages.head.variants.method.gan.space.n_s={grid: [2]}",
    "stages.head.variants.method.gan-semi.space.n_s={grid: [2]}",
]
PRESETS = {
    "paper-emnist": ("emnist", []),
    "paper-omniglot": ("omniglot", []),
    "paper-cifar100": ("cifar100_100x60.tar.gz", ["stages.finetune.params={gfm: all, p_ada: 0.5}"]),
}


@pytest.mark.chaos
@pytest.mark.parametrize("preset", PRESETS)
def test_paper_preset_runs_with_its_real_architecture(preset, real_data, tmp_path):
    source, overrides = PRESETS[preset]
    study = load_study(preset, [*SHORT_RUN, *overrides], data=real_data / source)
    results = sweep.run(study, tmp_path, quiet=True)
    assert results.ok
    assert results.selected("features", 0).metrics["size"] == (
        512 if preset == "paper-emnist" else 2048
    )
    assert results.trials.test_accuracy.count() == 5
    assert (tmp_path / "report" / "report.html").exists()
