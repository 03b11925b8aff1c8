"""Parameter models that stages share, and the checks that run before any job is submitted."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationInfo, model_validator

import sweep
from fsaug import data
from fsaug.models.gan import GanArchitecture
from fsaug.models.storage import load_tensors
from fsaug.stages.common.inputs import get_data_directory


class StageParams(BaseModel):
    """Base class of stage parameters, which are validated against the study during planning."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    required_stages: ClassVar[tuple[str, ...]] = ()
    """The stages that must be upstream of this one."""
    reported_metrics: ClassVar[tuple[str, ...]] = ()
    """The metrics reported during training. The one that `select` names chooses the weights."""
    distributed: ClassVar[bool] = False
    """Whether the stage can run on several ranks."""
    supports_shared_process: ClassVar[bool] = False
    """Whether its trials use no global state, so that they can run in threads of one process."""

    @model_validator(mode="after")
    def _validate_in_study(self, info: ValidationInfo) -> Self:
        context = info.context
        if context is None:
            return self
        if context.ranks > 1 and not self.distributed:
            raise ValueError(
                "this stage runs in one process: set resources.ranks only on the stages that "
                "support data parallelism (classifier, gan, finetune, flow, adapt)"
            )
        for stage in self.required_stages:
            require_upstream(context, stage)
        if self.reported_metrics:
            _require_selection_metric(context, self.reported_metrics)
        self.check_context(context)
        return self

    def check_context(self, context: sweep.Context) -> None:
        """Raise ValueError if the values conflict with the data, rank count or upstream stages."""


class FoldParams(StageParams):
    """Parameters of a stage that runs once per cross-validation fold, and once on all images."""

    fold: PositiveInt | Literal["all"]


class SplitParams(StageParams):
    """Parameters of the `split` stage, from which `supports` recomputes the split."""

    targets: PositiveInt | Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The number of target classes or, if below 1, their fraction of all classes."""

    def draw_split(self, data_directory: Path, seed: int) -> data.ClassSplit:
        """Return the class split of the data in `data_directory` for `seed`."""
        images, count = data.load(data_directory), self.targets
        if isinstance(count, float):
            count = max(2, int(count * len(images.class_names)))
        return data.split_classes(images.labels, seed, count, images.originals)

    def check_context(self, context: sweep.Context) -> None:
        """Raise ValueError if a seed is out of range or leaves too few classes or images."""
        for seed in context.seeds:
            if not 0 <= seed < 2**32:
                raise ValueError(f"seed {seed} is out of range for a split: use 0 to {2**32 - 1}")
            split = self.draw_split(get_data_directory(context), seed)
            counts = len(split.source_classes), len(split.target_classes)
            if min(counts) < 2:
                raise ValueError(
                    f"targets = {self.targets} leaves {counts[0]} source and {counts[1]} target "
                    "classes, and a classifier needs two on each side: change it or add classes"
                )
            if min(len(split.source), len(split.valid)) < 4 or not len(split.test):
                raise ValueError(
                    f"seed {seed} leaves {len(split.source)} source, {len(split.valid)} validation "
                    f"and {len(split.test)} test images; the minimum is 4, 4 and 1: add images"
                )


def _require_selection_metric(context: sweep.Context, reported_metrics: Collection[str]) -> None:
    if context.watched is None:
        raise ValueError(
            "this stage keeps the weights of its best evaluation, so it needs `select` and `stop`: "
            "`stop: {patience: null}` trains to the last step"
        )
    if context.watched not in reported_metrics:
        raise ValueError(
            f"`select` names the metric {context.watched}, which this stage does not report "
            f"during training: choose from {', '.join(reported_metrics)}"
        )


def require_upstream(context: sweep.Context, stage: str) -> None:
    """Raise ValueError unless `stage` is upstream."""
    if stage not in context.upstream:
        raise ValueError(f"this stage reads the results of `{stage}`: add that to its `needs`")


def require_one_of(context: sweep.Context, stages: Collection[str]) -> None:
    """Raise ValueError unless exactly one of `stages` is upstream."""
    if (count := len(context.upstream.keys() & set(stages))) != 1:
        names = " or ".join(f"`{stage}`" for stage in stages)
        raise ValueError(
            f"this stage reads the results of {names}, and {count} of them are upstream: "
            "change its `needs` so that exactly one is"
        )


def check_sample_count(n_s: int, context: sweep.Context) -> None:
    """Raise ValueError if the `samples` stage generates fewer than `n_s` images per class."""
    if n_s:
        require_upstream(context, "samples")
        per_class = min(point["per_class"] for point in context.upstream["samples"])
        if n_s > per_class:
            raise ValueError(
                f"n_s = {n_s}, but only {per_class} images per class are generated: "
                "increase stages.samples.params.per_class"
            )


def check_finetuning_batch_size(batch_size: int, context: sweep.Context) -> None:
    """Call `check_batch_size` for each upstream GAN, whether it is trained or read from a file."""
    for point in context.upstream["gan"]:
        config = load_tensors(point["file"]) if "file" in point else point
        architecture = GanArchitecture.model_validate(config["architecture"])
        check_batch_size(batch_size, context.ranks, architecture.batch_multiple)


def check_batch_size(batch_size: int, rank_count: int, multiple: int = 1) -> None:
    """Raise ValueError unless `batch_size` is a multiple of `rank_count` × `multiple`."""
    if batch_size % (rank_count * multiple):
        groups = f" in the minibatch layer's groups of {multiple}" if multiple > 1 else ""
        raise ValueError(
            f"batch_size {batch_size} is not divisible among {rank_count} rank(s){groups}: "
            f"use a multiple of {rank_count * multiple}"
        )
