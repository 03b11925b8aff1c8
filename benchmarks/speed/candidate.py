"""fsaug's implementation of each row, with default settings unless the workload sets them.

On a GPU, it turns on `cuda_graphs`, `compile` and `score_on_device`.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from benchmarks.speed import workload
from benchmarks.speed.workload import (
    Examples,
    Params,
    Step,
    TimedSection,
    Workload,
    create_step_sections,
)
from fsaug.metrics import extractors
from fsaug.metrics.frechet import Reference
from fsaug.models.classifier import Classifier
from fsaug.models.gan import Gan, GanArchitecture
from fsaug.stages.common.scorers import resolve_scoring_precision
from fsaug.stages.finetune import FinetuneParams
from fsaug.stages.head import HeadParams
from fsaug.training import cuda_graphs, head
from fsaug.training.classifier import ClassifierLearner, ClassifierTraining
from fsaug.training.gan import Adaptation, GanLearner, GanTraining
from fsaug.training.loop import train
from fsaug.training.placement import Placement, Precision
from fsaug.training.scoring import RealFeatures, Scorer
from fsaug.training.views import StoredViews, View, ViewSettings, create_fresh_views, stack_views


def to_tensors(examples: Examples) -> tuple[Tensor, Tensor]:
    """Return the images and labels of `examples` as tensors."""
    return torch.from_numpy(examples.images), torch.from_numpy(examples.labels)


def create_placement(work: Workload) -> Placement:
    """Return a single-rank placement on the workload's device."""
    return Placement(torch.device(work.device))


def create_gan(work: Workload) -> Gan:
    """Return an untrained GAN of the workload's architecture."""
    return Gan(GanArchitecture(**workload.ARCHITECTURE), work.channel_count, work.class_count)


def create_extractor(
    work: Workload, architecture: Any, precision: Precision = "auto"
) -> extractors.Extractor:
    """Return an extractor with an untrained backbone of `architecture`."""
    backbone = Classifier(architecture, work.channel_count, work.class_count).backbone
    return extractors.from_module(
        backbone, "classifier", work.device, create_placement(work).resolve_dtype(precision)
    )


def create_step(work: Workload, row: str, params: Params) -> Step:
    """Return the training step function for one case of `row`."""
    if row == "classifier_pretrain":
        network = Classifier(params["architecture"], work.channel_count, work.class_count)
        training = ClassifierTraining(**workload.CLASSIFIER, cuda_graphs=True)
        return ClassifierLearner(
            network, training, *to_tensors(work.load_source()), 0, create_placement(work)
        ).step
    pretraining = row == "gan_pretrain"
    options = {"cuda_graphs": True, "compile": "auto" if work.device == "cpu" else True}
    settings = (GanTraining if pretraining else FinetuneParams)(**workload.GAN, **options)
    labelled = to_tensors(work.load_source() if pretraining else work.load_supports())
    pool, placement = to_tensors(work.load_valid())[0], create_placement(work)
    adaptation = Adaptation(**params)
    learner = GanLearner(create_gan(work), settings, adaptation, *labelled, pool, 0, placement)

    def step(number: int) -> None:
        if number % settings.g_every == 0:  # as in `train`, one call runs the whole cycle
            assert learner.run_steps(number, sys.maxsize) == number + settings.g_every

    return step


def create_overlapping_step(create: Callable[[], Step], trial_count: int) -> Step:
    """Return a step of `trial_count` trials, each on its own stream as under `shared_process`."""
    if trial_count == 1:
        return create()
    steps = {}
    for _ in range(trial_count):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            steps[stream] = create()

    def step_all(number: int) -> None:
        for stream, step in steps.items():
            with torch.cuda.stream(stream):
                step(number)

    return step_all


def compile_case(work: Workload, row: str, case: str) -> None:
    """Fill the compiler's cache on disk with the code of one `case` of `row`."""
    create_step(work, row, workload.STEPS[row][case])(0)


def create_training_sections(work: Workload, row: str) -> Iterator[TimedSection]:
    """Yield the timed sections of each case of `row`."""
    count, section_count = work.get_section_counts(row)
    capture_steps = (cuda_graphs.WARM_UP_CALLS + 1) * int(workload.GAN["g_every"])
    warm_up = 0 if work.device == "cpu" else capture_steps
    for case, params in workload.STEPS[row].items():
        # Use twice the baseline's steps, so that a section is long enough to time accurately.
        trial_count = work.pack if row == "gan_finetune" and work.device != "cpu" else 1
        step = create_overlapping_step(partial(create_step, work, row, params), trial_count)
        for section in create_step_sections(case, step, 2 * count, section_count, warm_up):
            yield section._replace(weight=section.weight / trial_count)
        del step, section  # peak memory is that of one case


class _FlopCounter(TorchDispatchMode):
    """Counts FLOPs. torch's own counter uses module hooks that do not support `autograd.grad`."""

    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if formula := flop_registry.get(func.overloadpacket):
            self.total += formula(*args, **(kwargs or {}), out_val=result)
        return result


def count_step_flops(work: Workload, row: str) -> dict[str, float]:
    """Return each case's mean FLOPs per step in convolutions and matrix products."""
    flops, cycle = {}, 1 if row == "classifier_pretrain" else int(workload.GAN["g_every"])
    for case, params in workload.STEPS[row].items():
        with torch.compiler.set_stance("force_eager"):
            step = create_step(work, row, params)
            with _FlopCounter() as counter:
                for number in range(cycle):
                    step(number)
        flops[case] = counter.total / cycle
    return flops


def create_fid_sections(work: Workload) -> Iterator[TimedSection]:
    """Yield one section that generates images and computes their FID."""
    generator = create_gan(work).generator.to(work.device)
    precision = resolve_scoring_precision("classifier", "auto")
    extractor = create_extractor(work, workload.FID_EXTRACTOR, precision)
    images, labels = to_tensors(work.load_source(workload.FID_IMAGES))
    # The `reference` stage computes the real features once per seed, so use random ones here.
    features = torch.rand(len(labels), extractor.features(images[:64]).shape[1])
    real = RealFeatures(Reference.fit(features, extractor.name), features, labels)
    scorer = Scorer(real, extractor, 0, create_placement(work), precision, on_device=True)
    if work.device != "cpu":  # load the CUDA libraries, as the baseline's first batch does
        scorer.compute_fid(generator)
    yield TimedSection("fid", lambda: scorer.compute_fid(generator))


class InMemoryMonitor:
    """A training monitor that tracks the best accuracy and writes no checkpoint."""

    restored, should_stop, improved, best = None, False, False, -1.0

    def report(self, step: int, **metrics: float) -> None:
        """Record whether `valid_accuracy` is the best so far."""
        self.improved = metrics["valid_accuracy"] > self.best
        self.best = max(self.best, metrics["valid_accuracy"])

    def checkpoint(self, state: Callable[[], Any]) -> None:
        """Do nothing: the benchmark does not time checkpoints."""
        pass


def create_head_sweep_sections(work: Workload) -> Iterator[TimedSection]:
    """Yield a section for each head, which trains for all epochs on shared features and views."""
    backbone, device = create_extractor(work, workload.HEAD_BACKBONE), torch.device(work.device)
    classes = len(work.split.target_classes)
    max_sample_count = max(int(point["n_s"] or 0) for point in workload.HEAD_GRID)
    sets = {
        "supports": work.load_supports(),
        "samples": work.load_samples(max_sample_count),
        "valid": work.load_valid(),
    }

    def extract(images: Tensor) -> Tensor:
        return backbone.features(images).to(device)

    @cache
    def get_view_stack(name: str, settings: ViewSettings, views: int) -> View:
        images, labels = to_tensors(
            Examples(sets[name].images, work.renumber_targets(sets[name].labels))
        )
        source = create_fresh_views(extract, images.to(device), labels, settings, 0)
        return stack_views(source, views if settings.augments else 1)

    def fit_head(params: HeadParams) -> None:
        assert params.views != "fresh"
        settings = params.view_settings
        sources = [StoredViews(get_view_stack("supports", settings, params.views), 0)]
        if params.n_s:
            stack = get_view_stack("samples", settings, params.views)
            prefix = View(*(part[:, : params.n_s * classes] for part in stack))
            sources.append(StoredViews(prefix, 1))
        valid, labels, *_ = (part[0] for part in get_view_stack("valid", ViewSettings(), 1))
        learner = head.HeadLearner(valid.shape[1], classes, sources, params, 0, device)

        def evaluate() -> dict[str, float]:
            return {"valid_accuracy": head.compute_accuracy(learner.compute_logits(valid), labels)}

        with contextlib.redirect_stdout(None):
            train(learner, evaluate, InMemoryMonitor(), params.epochs, params.evaluate_every)

    for point in workload.HEAD_GRID:
        yield TimedSection(
            "grid", partial(fit_head, HeadParams(cuda_graphs=True, **workload.HEAD, **point))
        )
