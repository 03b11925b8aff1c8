"""Every message type: commands, journal records, ledger records and pipe messages.

The key `e` is the type's tag, and `t` a Unix time. `ticket` is an assignment index: the position
of a `RunCommand` among its job's, which the controller and the job both count. All but the pipe
messages are stored, so their keys and tags must not change.
"""

from typing import Any, Literal, NotRequired, TypedDict

type Metrics = dict[str, float | str]
type Outcome = Literal[
    "done",
    "invalid",
    "error",
    "memory",
    "crashed",
    "killed",
    "stalled",
    "interrupted",
    "disk",
    "input",
    "returned",
    "cancelled",
]
"""How an assignment ended. `returned` means that the job released it without starting it,
`invalid` that the stage function finished without the selected metric, and `input` that a file of
an upstream trial is missing or has changed."""


class ConfigCommand(TypedDict):
    """A job's first command, which holds its `JobConfig`."""

    e: Literal["job"]
    t: float
    brief: dict[str, Any]  # fixed name


class InputReference(TypedDict):
    """The selected trial of an upstream stage. `files` is whether it has a directory."""

    id: str
    attempt: str
    directory: str
    """The name of its `trial.dir`."""
    files: bool
    params: dict[str, Any]
    metrics: Metrics
    seed: NotRequired[int | None]


def format_input_name(stage: str, index: int) -> str:
    """Return the key in `RunCommand.inputs` of item `index` of the gathered trials of `stage`."""
    return f"{stage}[{index}]"


def get_input_stage(name: str) -> str:
    """Return the stage of the key `name` of `RunCommand.inputs`."""
    return name.partition("[")[0]


class RunCommand(TypedDict):
    """Assigns a trial to a job. `longest` is the stage's maximum trial duration in seconds."""

    e: Literal["run"]
    trial: str
    stage: str
    seed: int
    params: dict[str, Any]
    files: tuple[tuple[str, str], ...]
    inputs: dict[str, InputReference]
    longest: float | None
    model_input: NotRequired[dict[str, Any]]
    """The input of the parameter model, if that is not `params`."""
    sequence: NotRequired[int]
    """The number of the trial's earlier assignments; absent if 0."""


class JobIdCommand(TypedDict):
    """Records the id that the backend gave the job."""

    e: Literal["id"]
    id: str


class QuitCommand(TypedDict):
    """Tells a job to exit after its running trials."""

    e: Literal["quit"]


class CancelCommand(TypedDict):
    """Tells a job to release or stop the assignments with `indices`, and continue with the rest."""

    e: Literal["cancel"]
    indices: list[int]


class RequeuedCommand(TypedDict):
    """Records that SLURM requeued the job after its start number `restart`."""

    e: Literal["requeued"]
    restart: int


class CloseCommand(TypedDict):
    """Records the job's final state. A job that is still running exits when it reads this."""

    e: Literal["closed"]
    state: str


class StopDecision(TypedDict):
    """A scheduler's decision on whether `trial` stops at `step`."""

    e: Literal["verdict"]
    trial: str
    step: float
    stop: bool


type JobCommand = JobIdCommand | QuitCommand | CancelCommand | RequeuedCommand | CloseCommand
type Command = ConfigCommand | JobCommand | RunCommand | StopDecision
"""From the controller to a job, in `orders.jsonl`."""


class TaskRecord(TypedDict):
    """The task has started (`hello`), accepts no more trials (`leaving`), or exits (`bye`)."""

    e: Literal["hello", "leaving", "bye"]
    t: float
    node: NotRequired[str]


class EnvironmentRecord(TypedDict):
    """The host, the device and the library versions of a trial process."""

    e: Literal["environment"]
    t: float
    values: dict[str, str]


class AttemptRecord(TypedDict):
    """The keys of every record about one attempt."""

    t: float
    ticket: int  # fixed name


class StartRecord(AttemptRecord):
    """An attempt has started in process number `slot`, at byte `log` of that process's log."""

    e: Literal["start"]
    slot: int
    log: int
    trial: NotRequired[str]


class ProgressRecord(AttemptRecord):
    """An attempt's latest reported step and metrics."""

    e: Literal["progress"]
    step: float | None
    metrics: Metrics
    megabytes: NotRequired[int]
    """The peak memory so far, as in `EndRecord`."""


class CheckpointRecord(AttemptRecord):
    """An attempt has saved a new checkpoint, or has resumed from a new one of the stage's own."""

    e: Literal["saved"]


class RestoreRecord(AttemptRecord):
    """An attempt has loaded a checkpoint that was saved after `reports` calls of `Trial.report`."""

    e: Literal["restored"]
    reports: int


class RungRecord(AttemptRecord):
    """A reported value of the selected metric, for the scheduler."""

    e: Literal["rung"]
    step: float
    value: float


class ReportsRecord(TypedDict, total=False):
    """The part of a `ReportSummary` that a result stores. Format 1 has none."""

    best: Metrics
    """The metrics that differ at the best step; absent if the function returned a dict."""
    nan: list[str]
    wait: int
    """The most consecutive reports of the selected metric without a new best."""
    partial: bool
    """The other values cover only the reports after a format 1 checkpoint."""


class AttemptResult(TypedDict):
    """An attempt's outcome, with `error` if it is not `done`, and the other keys if it is.

    `files` is whether it has a directory, and `busy` the seconds spent in the stage function.
    """

    outcome: Outcome
    error: NotRequired[str]
    input: NotRequired[str]
    """With the outcome `input`, the id of the upstream trial."""
    metrics: NotRequired[Metrics]
    ending: NotRequired[str]
    reports: NotRequired[ReportsRecord]
    files: NotRequired[bool]
    busy: NotRequired[float]


class EndRecord(AttemptRecord, AttemptResult):
    """An assignment has ended, at byte `log` of its process's log if it had started."""

    e: Literal["end"]
    log: NotRequired[int]
    megabytes: NotRequired[int]
    """The peak memory of this rank's trial process with its children, in MiB."""


type AttemptUpdate = (
    StartRecord | ProgressRecord | CheckpointRecord | RestoreRecord | RungRecord | EndRecord
)
type JournalRecord = TaskRecord | EnvironmentRecord | AttemptUpdate
"""From a task to the controller, in `START.RANK.jsonl`."""


class CurvePoint(TypedDict):
    """One call of `Trial.report`, in `START.curves`.

    `number` counts the trial's calls, and continues from a checkpoint. Format 1 has neither it nor
    `ticket`.
    """

    trial: str
    ticket: NotRequired[int]  # fixed name
    number: NotRequired[int]
    t: int
    step: float
    metrics: Metrics


class ResultRecord(TypedDict):
    """`attempt` is the result of `trial` (`accept`), or `clean` deleted its files (`drop`)."""

    e: Literal["accept", "drop"]
    trial: str
    attempt: str


class ResetRecord(TypedDict):
    """`attempts` count neither as failures nor as results, so `trial` runs again."""

    e: Literal["forgive"]
    trial: str
    attempts: list[str]
    discard: NotRequired[bool]
    """Their files and a scheduler's decisions on them are not used either."""


class ProposalRecord(TypedDict):
    """A searcher's points from index `first` on. `last` means that it has no more."""

    e: Literal["propose"]
    search: str
    first: int
    points: list[dict[str, Any]]
    last: bool


class StopDecisionRecord(StopDecision):
    """A `StopDecision` with its scheduler group's id and the `value` that it was based on."""

    contest: str  # fixed name
    value: float


type LedgerRecord = ResultRecord | ResetRecord | ProposalRecord | StopDecisionRecord
"""From a controller to its successors, in `ledger.jsonl`."""


class Assignment(TypedDict):
    """A `RunCommand` with its assignment index."""

    e: Literal["assignment"]
    index: int
    command: RunCommand


class InterruptMessage(TypedDict):
    """Tells the running trial to save a checkpoint and exit."""

    e: Literal["interrupt"]


type SupervisorMessage = InterruptMessage | StopDecision
"""From a supervisor to a trial's process, through their pipe."""


class PreloadRequest(TypedDict):
    """A library's `module`, and the environment `variables` that a trial changed before its import.

    `importer` is the stage's module if the trial was importing that, and otherwise None.
    """

    module: str
    variables: dict[str, str | None]
    importer: str | None


class ForkCommand(TypedDict):
    """From a supervisor to its fork server: preload `requests`, then start `assignment`."""

    assignment: Assignment
    requests: list[PreloadRequest]
    refused: list[str]
    """The modules that must not be preloaded."""


class ForkedMessage(TypedDict):
    """The trial has started as process `pid`, which leads a process group."""

    e: Literal["forked"]
    pid: int


class ExitedMessage(TypedDict):
    """The trial's process has exited with `code`, and none of its children is left."""

    e: Literal["exited"]
    code: int
    is_revoked: bool
    """It was killed because another attempt had taken its directory."""
    peak_bytes: NotRequired[int]
    """The peak resident memory of its largest process."""


class RefusedMessage(TypedDict):
    """The server cannot fork after importing `module`, and exits."""

    e: Literal["refused"]
    module: str


type ServerMessage = ForkedMessage | ExitedMessage | RefusedMessage
"""From a fork server to its supervisor."""


class ActivityMessage(TypedDict):
    """An event in a trial.

    It has `saved` a checkpoint, has `resumed` from a new one of its own, is `waiting` for disk
    space, or has set a `handler` for a stop signal.
    """

    e: Literal["saved", "resumed", "waiting", "handler"]


class HeartbeatMessage(TypedDict):
    """The trial's latest step and metrics, and whether it `saves` checkpoints."""

    e: Literal["heartbeat"]
    step: float | None
    metrics: Metrics
    saves: bool


class ReportMessage(TypedDict):
    """One call of `Trial.report`. `value` is the selected metric if a scheduler needs it."""

    e: Literal["report"]
    number: int
    step: float
    metrics: Metrics
    value: NotRequired[float]


class RestoreMessage(TypedDict):
    """The content of a `RestoreRecord`."""

    e: Literal["restored"]
    reports: int


class ImportsMessage(TypedDict):
    """The libraries that the trial has imported itself, and that later trials can share."""

    e: Literal["imports"]
    requests: list[PreloadRequest]


class RestartMessage(TypedDict):
    """The process exits, to be forked again with `requests`, or without the module `conflict`."""

    e: Literal["restart"]
    requests: list[PreloadRequest]
    conflict: str | None
    has_begun: bool
    """It has done more than import the stage's module."""


class EndMessage(TypedDict):
    """The trial's result. `has_finished` means that no stop signal can have cut its work short."""

    e: Literal["end"]
    result: AttemptResult
    has_finished: bool


type TrialMessage = (
    ActivityMessage | HeartbeatMessage | ReportMessage | RestoreMessage | EnvironmentRecord
)
type RunnerMessage = TrialMessage | ImportsMessage | RestartMessage | EndMessage
"""From a trial's process to its supervisor."""
