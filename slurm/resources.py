"""A job's resource request, and the parsing of durations and sizes."""

import math
import operator
import re
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    field_serializer,
    model_validator,
)

_NUMBER = r"\d+(?:\.\d+)?"
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_DURATION_PART = (
    rf"({_NUMBER})\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"
)
_MEGABYTES = {"m": 1, "g": 1024, "t": 1024**2}


def parse_seconds(value: Any) -> float:
    """Return the seconds in `90s`, `1h30m`, `4:00:00`, `2-12:00:00`, or a number of minutes."""
    text = str(value).strip().lower()
    if re.fullmatch(_NUMBER, text):
        return float(text) * 60
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", text) or re.fullmatch(
        r"(\d+)-(\d+)(?::(\d\d))?()", text
    ):
        parts = zip(clock.groups(), _SECONDS.values(), strict=True)
        return sum(int(count or 0) * unit for count, unit in parts)
    if re.fullmatch(f"(?:{_DURATION_PART})+", text):
        return sum(
            float(count) * _SECONDS[unit[0]] for count, unit in re.findall(_DURATION_PART, text)
        )
    if re.fullmatch(r"\d+:\d\d", text):
        raise ValueError(f"{text} could be hours or minutes; write {text}:00 or 0:{text:0>5}")
    raise ValueError(f"{value!r} is not a duration; write it like 90s, 10m, 2h or 4:00:00")


def _require_unit(value: Any) -> Any:
    if re.fullmatch(_NUMBER, str(value).strip()):
        raise ValueError(f"give a unit, like {value}s or {value}m")
    return value


def parse_megabytes(value: Any) -> int:
    """Return the megabytes in a size such as `500M` or `16G`, rounded up."""
    size = re.fullmatch(rf"({_NUMBER})\s*([mgt])(?:i?b)?", str(value).strip().lower())
    if not size:
        raise ValueError(f"{value!r} is not a size with a unit; write it like 500M or 16G")
    return math.ceil(float(size[1]) * _MEGABYTES[size[2]])


Seconds = Annotated[float, BeforeValidator(parse_seconds), PlainSerializer(lambda s: f"{s:f}s")]
Interval = Annotated[Seconds, BeforeValidator(_require_unit)]
"""A duration that requires a unit, because sbatch's default of minutes does not apply to it."""
Megabytes = Annotated[int, BeforeValidator(parse_megabytes), PlainSerializer(lambda m: f"{m}M")]


class Resources(BaseModel):
    """The resources that a stage requests for each of its jobs.

    Args:
        nodes: The number of nodes.
        ranks: The number of processes of one trial, on all nodes together.
        gpus: GPUs for each rank. `auto` is one on a local machine that has a GPU, and otherwise 0.
        cpus: Cores for each rank, and its thread count.
        memory: Memory for each rank, with a unit, such as `16G`. It is stored in megabytes. With
            a list of rising sizes, a trial that runs out of memory gets the next one.
        next_memory: The sizes after the first of a list in `memory`.
        time: A job's time limit, such as `90s`, `1h30m`, `4:00:00` or a number of minutes. It is
            stored in seconds.
        pack: The number of trials that run concurrently in one job and share its GPUs.
        shared_process: Run those trials in one process, each on its own CUDA stream, so that
            their kernels overlap. `cpus` and `memory` are then for all of them together. Only the
            built-in `finetune` and `head` stages support it.
        partition: The SLURM partition, in place of the site's.

    Raises:
        pydantic.ValidationError: A value is invalid, `ranks` is not a multiple of `nodes`, or both
            `pack` and `ranks` exceed 1.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    nodes: int = Field(default=1, ge=1)
    ranks: int = Field(default=1, ge=1)
    gpus: Annotated[int, Field(ge=0)] | Literal["auto"] = 0
    cpus: int = Field(default=1, ge=1)
    memory: Megabytes = Field(default=2048, gt=0)
    next_memory: tuple[Megabytes, ...] = Field(default=(), exclude=True)
    time: Seconds = Field(default=3600.0, gt=0)
    pack: int = Field(default=1, ge=1)
    shared_process: bool = False
    partition: Annotated[str, Field(pattern=r"^[\w.,+-]+$", coerce_numbers_to_str=True)] | None = (
        Field(default=None, exclude_if=operator.not_)
    )

    @model_validator(mode="before")
    @classmethod
    def _split_memory(cls, raw_value: Any) -> Any:
        sizes = raw_value.get("memory") if isinstance(raw_value, dict) else None
        if not isinstance(sizes, list | tuple) or not sizes:
            return raw_value
        if any(low >= high for low, high in pairwise(map(parse_megabytes, sizes))):
            raise ValueError(f"each size in memory must exceed the one before, unlike in {sizes}")
        return raw_value | {"memory": sizes[0], "next_memory": sizes[1:]}

    @field_serializer("memory")
    def _join_memory(self, memory: int) -> str | list[str]:
        sizes = [f"{size}M" for size in (memory, *self.next_memory)]
        return sizes if self.next_memory else sizes[0]

    @model_validator(mode="after")
    def _check_layout(self) -> Self:
        if self.ranks % self.nodes:
            raise ValueError(
                f"ranks ({self.ranks}) counts all processes, so it must be a multiple of "
                f"nodes ({self.nodes})"
            )
        if self.pack > 1 and self.ranks > 1:
            raise ValueError("pack is for single-rank trials; set pack or ranks to 1")
        if self.shared_process and self.ranks > 1:
            raise ValueError("shared_process is for single-rank trials; set ranks to 1")
        return self

    def raise_memory(self, too_small: int) -> Self:
        """Return these resources with their first size above `too_small` megabytes, or the last."""
        sizes = (self.memory, *self.next_memory)
        memory, *rest = [size for size in sizes if size > too_small] or sizes[-1:]
        return self.model_copy(update={"memory": memory, "next_memory": tuple(rest)})

    @property
    def trials_per_process(self) -> int:
        """The number of concurrent trials that share one process's `cpus` and `memory`."""
        return self.pack if self.shared_process else 1

    @property
    def gpu_count(self) -> int:
        """The GPUs for each rank. `auto` counts as 0 until a backend has resolved it."""
        return 0 if self.gpus == "auto" else self.gpus
