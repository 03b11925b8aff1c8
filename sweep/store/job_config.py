"""The settings that a job reads from its first command."""

from typing import Annotated, Literal, Self

from pydantic import Field

from slurm.resources import Megabytes, Resources, Seconds
from sweep.store.job_directory import JobDirectory
from sweep.store.study_plan import CommandPlan, StagePlan, StoredModel
from sweep.study.schema import Select, Stop

OUTPUT_NAME = "files"
"""The name of `trial.dir` in a trial's directory."""


class StageConfig(StoredModel):
    """The part of a `StagePlan` that a job needs."""

    run: str
    command: CommandPlan | None = None
    signature: str
    code: str
    generation: int
    select: Select | None
    stop: Stop | None
    scheduled: bool
    milestones: list[float] | None = None
    stall: Seconds | None
    memory: Megabytes

    @classmethod
    def from_plan(cls, stage: StagePlan) -> Self:
        """Return the configuration of `stage`. Fields of the same name are copied."""
        fields = dict(stage) | dict(stage.version) | {"memory": stage.resources.memory}
        fields |= {"signature": stage.signature, "scheduled": stage.scheduler is not None}
        return cls.model_construct(None, **{name: fields[name] for name in cls.model_fields})


class JobConfig(StoredModel):
    """Everything that a job needs to know about the study and its backend."""

    name: str
    """The name of its batch in the backend."""
    launch: int
    on: Literal["local", "slurm"]
    code: str
    resources: Annotated[Resources, Field(alias="shape")]
    data: str | None
    data_digest: str | None
    checkpoint_seconds: float
    tick: float
    prefetch_seconds: Annotated[float, Field(alias="backlog")]
    idle_timeout: Annotated[float, Field(alias="linger")]
    file_delay: float
    stages: dict[str, StageConfig]
    gpu_group_count: int = 1
    """The number of disjoint GPU sets that the job's `pack` trials spread over."""
    output_name: str | None = OUTPUT_NAME
    """None in a job of 0.1.0, which named `trial.dir` after the attempt."""
    reused_from: str | None = Field(default=None, exclude_if=lambda path: path is None)
    """The run in which the job ran, if `--reuse` has copied its records."""


def read_job_config(directory: JobDirectory) -> JobConfig | None:
    """Consume the first command of `directory` and return its settings; None if it is absent."""
    command = next(directory.commands.read(), None)
    if not command or command["e"] != "job":
        return None
    return JobConfig.model_validate({"output_name": None} | command["brief"])
