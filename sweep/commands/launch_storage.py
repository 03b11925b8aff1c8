"""Number, describe and store a launch, unless it repeats the previous one."""

import time
from collections.abc import Sequence

from sweep.commands.launch_changes import format_command_line, list_launch_changes
from sweep.errors import StudyError
from sweep.state.history import History
from sweep.store.cancellations import clear_cancellations
from sweep.store.run_directory import RunDirectory, list_file_numbers
from sweep.store.study_plan import Launch

CONCURRENT_LAUNCH_MESSAGE = "another command has launched {} meanwhile; repeat this one"


def _is_repetition(launch: Launch, previous: Launch) -> bool:
    """Return whether `launch` has the settings of `previous`, and resets no further trial."""
    keys = ("number", "started", "command", "changes", "resets")
    is_same = launch.model_copy(update={key: getattr(previous, key) for key in keys}) == previous
    return is_same and set(map(repr, launch.resets)) <= set(map(repr, previous.resets))


def number_launch(
    directory: RunDirectory, launch: Launch, previous: Launch | None, notes: Sequence[str] = ()
) -> Launch:
    """Return `previous` if `launch` adds nothing to it, and else `launch` as the next one.

    `notes` are changes that the two launches do not show.
    """
    if previous and not notes and _is_repetition(launch, previous):
        return previous
    changes = [*list_launch_changes(directory, previous, launch), *notes]
    secrets = {*launch.plan.secrets, *(previous.plan.secrets if previous else ())}
    fields = {
        "number": previous.number + 1 if previous else 1,
        "started": time.time(),
        "command": format_command_line(secrets),
        "changes": changes or ["no change to the study or its code"],
    }
    return launch.model_copy(update=fields)


def check_no_later_launch(directory: RunDirectory, previous: Launch | None) -> None:
    """Raise StudyError if a launch has been stored since `previous` was read."""
    expected_number = previous.number if previous else 0
    if max(list_file_numbers(directory.launches), default=0) != expected_number:
        raise StudyError(CONCURRENT_LAUNCH_MESSAGE.format(directory.path))


def store_launch(
    directory: RunDirectory, launch: Launch, previous: Launch | None, notes: Sequence[str] = ()
) -> Launch:
    """Store `launch` unless it repeats `previous`, apply its resets, and return the current one.

    The caller holds the lease. `notes` are as in `number_launch`.
    """
    if (launch := number_launch(directory, launch, previous, notes)) is not previous:
        check_no_later_launch(directory, previous)
        directory.write_launch(launch)
    if launch.resets:
        History.load(directory).reset_trials(launch.resets)
    clear_cancellations(directory)
    return launch
