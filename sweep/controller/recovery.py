"""What a controller does about lost records and outdated files. Each step can be repeated."""

import time
from collections.abc import Callable, Iterable

from sweep.state.history import History
from sweep.state.job_state import Attempt, get_input_attempts
from sweep.store.messages import LedgerRecord, ResetRecord, RunCommand


def check_file_sizes(history: History) -> None:
    """Raise OSError if a file was truncated after it was read: `history` must be loaded again."""
    for journal in history.list_open_files():
        if journal.is_truncated:
            raise OSError(f"{journal.path} was truncated while the run was using it")


def reset_lost_results(history: History, file_delay: float, log: Callable[[str], None]) -> None:
    """Make each trial run again whose result is in the ledger but not in its job's files.

    Raise OSError if the records appear within `file_delay` seconds: this host had cached their
    absence, and `history` must be loaded again.
    """
    history.reserve_batch_numbers()
    if not (lost := history.find_lost_results()):
        return
    run = history.run
    if file_delay:
        log(f"{len(lost)} results are not visible in {run.jobs}; waiting {file_delay:g} s for them")
        time.sleep(file_delay)
        if History.load(run).find_lost_results() != lost:
            raise OSError(f"{run.jobs} was not completely visible from this host")
    for line in history.describe_lost_results():
        log(
            f"{line}. They run again, as do the trials made from them; "
            f"their old files are kept in {run.trials}/*/*.replaced-*"
        )
    records: list[ResetRecord] = []
    for trial_id, name in lost.items():
        attempts = history.trials[trial_id].attempts
        if all(attempt.outcome for attempt in attempts):  # A running attempt keeps its directory.
            run.set_trial_aside(trial_id)
        names = sorted({name, *(attempt.name for attempt in attempts if attempt.outcome)})
        records.append({"e": "forgive", "trial": trial_id, "attempts": names})
    # An open job would keep the trials that it has finished until its idle timeout.
    for job in {history.trials[trial_id].job for trial_id in lost}:
        if job and not job.has_quit_command:
            job.send({"e": "quit"})
    history.reset_trials(records)


def reset_input(
    history: History, attempt: Attempt, log: Callable[[str], None]
) -> list[LedgerRecord]:
    """Return the record that recomputes the input which `attempt` found damaged, if one is due.

    An input is recomputed once, because a trial that writes into its input would damage it forever.
    """
    trial, source = history.trials[attempt.trial_id], history.trials[attempt.damaged_input or ""]
    is_latest = attempt.sequence == trial.sequence and attempt in trial.counted_attempts
    if not source.result or not is_latest:
        return []
    if any(other.outcome == "done" and other is not source.result for other in source.attempts):
        return []
    log(f"{attempt.error}; trial {source.result.trial_id} runs again, as do those made from it")
    return [source.build_reset_record()]


def discard_outdated_files(history: History, commands: Iterable[RunCommand]) -> None:
    """Set aside the directory of each trial of `commands` that must not continue from its files.

    Those are the files of a result that was reset, and files made from other or unknown inputs.
    """
    records: list[ResetRecord] = []
    for command in commands:
        trial = history.trials[command["trial"]]
        has_other_inputs = trial.inputs != get_input_attempts(command)
        if has_other_inputs or trial.has_discarded_files:
            history.run.set_trial_aside(command["trial"])
        if has_other_inputs and trial.attempts:
            records.append(trial.build_reset_record())
    if records:
        history.ledger.append(records)
