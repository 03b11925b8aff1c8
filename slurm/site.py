"""One cluster's settings, which are separate from the study so that a study is portable."""

import re
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    model_validator,
)

from slurm.flags import Flags, merge_flags, normalise_flags, validate_sbatch_flags
from slurm.resources import Interval, Megabytes, Seconds

type JobKind = Literal["gpu", "cpu", "controller"]

_GPU_FLAGS = re.compile(".*(gpu|gres|tres).*")
_TRIAL_ONLY_FLAGS = re.compile(
    "exclusive|licenses|mail-.*|mem|time|nodes|ntasks.*|cpus-per-task|signal"
)
_CLUSTER_FLAGS = ("account", "qos", "clusters", "export", "mem-per-cpu")
"""Flags that do not depend on the partition."""
_SRUN_RESERVED_FLAGS = ("error", "nodes", "ntasks", "ntasks-per-node", "output")


def _require_one_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError("must be one line of printable text")
    return text


def _validate_srun_flags(flags: Flags) -> Flags:
    for name in flags.keys() & _SRUN_RESERVED_FLAGS:
        raise ValueError(f"srun's --{name} is set by the harness, not by a site")
    return flags


Line = Annotated[str, AfterValidator(_require_one_line)]
_Flags = Annotated[dict[str, StrictBool | Line], BeforeValidator(normalise_flags)]
SbatchFlags = Annotated[_Flags, AfterValidator(validate_sbatch_flags)]
SrunFlags = Annotated[_Flags, AfterValidator(_validate_srun_flags)]
Setup = Annotated[tuple[str, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


class JobSettings(NamedTuple):
    """A site's settings for one kind of job. `flags` include the partition and the account."""

    flags: Flags
    srun_flags: Flags
    setup: tuple[str, ...]
    python: str | None


class _Section(BaseModel):
    """The keys of a site file's top level that `cpu` and `controller` can override."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    partition: Line | None = None
    account: Line | None = None
    qos: Line | None = None
    constraint: Line | None = None
    python: Line | None = None

    def _get_named_flags(self) -> Flags:
        names = {"partition", "account", "qos", "constraint"}
        return self.model_dump(include=names, exclude_none=True)


class CpuJob(_Section):
    """The settings that differ for jobs without a GPU."""

    setup: Setup | None = None
    flags: SbatchFlags | None = None
    srun_flags: SrunFlags | None = None


class ControllerJob(CpuJob):
    """The settings of the one-CPU job that runs a detached controller."""

    time: Seconds = Field(default=4 * 3600.0, gt=0)
    memory: Megabytes = Field(default=4096, gt=0)


def _drop_flags(flags: Flags, patterns: list[re.Pattern[str]]) -> Flags:
    """Return `flags` without the literal values whose names match one of `patterns`."""
    return {
        name: value
        for name, value in flags.items()
        if value is False
        or (value is True and name.startswith(("ntasks", "nodes")))
        or not any(pattern.fullmatch(name) for pattern in patterns)
    }


class Site(_Section):
    """The settings of one SLURM cluster. The fields are the keys of a site file.

    Args:
        partition: The value of sbatch's `--partition`.
        account: The value of sbatch's `--account`.
        qos: The value of sbatch's `--qos`.
        constraint: The value of sbatch's `--constraint`.
        python: A shell command that starts Python in a job, such as a container launcher.
        cluster: The value of `--clusters`, for every SLURM command.
        gpu_type: The GPU type to request, such as `a100`.
        node_gpus: The GPUs of a node, where a GPU job gets whole nodes. Trials spread over them.
        setup: Shell lines that run before each job's tasks.
        flags: Other sbatch flags, by long name. One replaces a generated flag that it conflicts
            with, and `False` leaves a generated flag out.
        srun_flags: The same for srun.
        max_jobs: The maximum number of the run's jobs, queued or running.
        max_array_size: The maximum number of jobs in one array.
        poll: The interval between calls of squeue, with a unit, such as `10s`.
        file_delay: The maximum delay before another node's files are visible, with a unit.
        on_end: A shell command that the controller runs when the run ends.
        cpu: The `partition`, `account`, `qos`, `constraint`, `python`, `setup`, `flags` and
            `srun_flags` of jobs without a GPU.
        controller: The same keys, and `time` and `memory`, for a detached controller's job.

    Raises:
        pydantic.ValidationError: A value is invalid, or `flags` has a flag that identifies a job.
    """

    cluster: Line | None = None
    gpu_type: Line | None = None
    node_gpus: int | None = Field(default=None, ge=1)
    setup: Setup = ()
    flags: SbatchFlags = {}
    srun_flags: SrunFlags = {}
    max_jobs: int = Field(default=100, ge=1)
    max_array_size: int = Field(default=1000, ge=1)
    poll: Interval = Field(default=10.0, gt=0)
    file_delay: Interval = 60.0
    on_end: str | None = None
    cpu: CpuJob | None = None
    controller: ControllerJob = ControllerJob()

    @model_validator(mode="after")
    def _check_cluster(self) -> Self:
        cluster = self.get_flags().get("clusters")
        if self.cluster and cluster != self.cluster:
            raise ValueError(f"cluster is {self.cluster}, but flags.clusters is {cluster}")
        validate_sbatch_flags({"clusters": cluster} if cluster else {})
        if any("clusters" in (job.flags or {}) for job in (self.cpu, self.controller) if job):
            raise ValueError("all jobs of a run use one cluster; set `cluster` at the top level")
        return self

    def get_flags(self) -> Flags:
        """Return the sbatch flags that the top level sets, by a key or under `flags`."""
        cluster: Flags = {"clusters": self.cluster} if self.cluster else {}
        return self._get_named_flags() | cluster | self.flags

    def get_job_settings(self, kind: JobKind, variable_flags: Flags) -> JobSettings:
        """Return the settings of one kind of job.

        Args:
            kind: `gpu` or `cpu` for a job that runs trials, or `controller`.
            variable_flags: The flags from the user's variables, which count as top-level flags
                but also apply to a section that has its own partition.

        Returns:
            The top level's settings, with the overrides of `cpu` and `controller` that apply.
        """
        sections = [self.cpu] if self.cpu and kind != "gpu" else []
        dropped = [_GPU_FLAGS] if sections else []
        if kind == "controller":
            sections, dropped = [*sections, self.controller], [_GPU_FLAGS, _TRIAL_ONLY_FLAGS]
        flags, overrides = self.get_flags(), Flags()
        srun_flags, setup, python = _drop_flags(self.srun_flags, dropped), self.setup, self.python
        for section in sections:
            section_flags = section._get_named_flags() | (section.flags or {})
            if "partition" in section_flags:
                flags, overrides = map(_keep_cluster_flags, (flags, overrides))
            overrides = merge_flags(_drop_flags(overrides, dropped), section_flags)
            srun_flags = srun_flags | (section.srun_flags or {})
            setup = setup if section.setup is None else section.setup
            python = section.python or python
        flags = merge_flags(_drop_flags(flags | variable_flags, dropped), overrides)
        return JobSettings(flags, srun_flags, setup, python)


def _keep_cluster_flags(flags: Flags) -> Flags:
    """Return the `flags` that hold in any partition: those that leave out or reword ours."""
    return {
        name: value
        for name, value in flags.items()
        if name in _CLUSTER_FLAGS or value is False or (value is True and name == "ntasks")
    }
