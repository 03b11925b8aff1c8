"""Which attempt is a trial's result after reruns and lost records, on synthetic journals."""

import os
import shutil
from pathlib import Path

import pytest

from sweep.controller import recovery
from sweep.journal import Journal
from sweep.state.history import History
from sweep.store.job_directory import JobDirectory
from sweep.store.run_directory import RunDirectory

STORED_COMMANDS = Path(__file__).with_name("stored") / "format-1/jobs/1/0/orders.jsonl"
CLOSE_COMMAND = {"e": "closed", "state": "COMPLETED"}


@pytest.fixture
def run(tmp_path):
    return RunDirectory(tmp_path)


def build_command(trial_id, sequence=0, **inputs):
    references = {name: {"id": name, "attempt": attempt} for name, attempt in inputs.items()}
    command = {"e": "run", "trial": trial_id, "stage": "train", "inputs": references}
    return command | {"sequence": sequence}


def build_records(index, trial_id, outcome="done", **keys):
    start = {"e": "start", "t": 1, "ticket": index, "trial": trial_id}
    end = {"e": "end", "t": 2, "ticket": index, "outcome": outcome, **keys}
    return [start, end | {"metrics": {"of": trial_id}, "ending": "done", "files": True, "busy": 1}]


def write_job(run, number, *commands, is_open=False):
    """Write job `number`-0, in which the trial of each of `commands` is done."""
    job = JobDirectory(run.jobs / str(number) / "0")
    job.path.mkdir(parents=True)
    job.commands.append([next(Journal(STORED_COMMANDS).read()), *commands])
    job.commands.append([] if is_open else [CLOSE_COMMAND])
    for index, command in enumerate(commands):
        job.open_journal(0, 0).append(build_records(index, command["trial"]))
    return job


def write_model(run, trial_id):
    (directory := run.get_trial_directory(trial_id)).mkdir(parents=True)
    (directory / "model").touch()


def accept_attempt(run, trial_id, attempt):
    run.open_ledger().append([{"e": "accept", "trial": trial_id, "attempt": attempt}])


def get_results(history):
    return {key: trial.result.name for key, trial in history.trials.items() if trial.result}


def test_descendants_lose_their_results_with_their_input(run):
    child, grandchild = (
        build_command("b", a="1-0.0.0"),
        build_command("c", a="1-0.0.0", b="1-0.0.1"),
    )
    write_job(run, 1, build_command("a"), child, grandchild, build_command("other"))
    history = History.load(run)
    assert len(get_results(history)) == 4
    history.reset_trials([history.trials["a"].build_reset_record()])
    assert get_results(history) == get_results(History.load(run)) == {"other": "1-0.0.3"}
    assert history.revision == 1
    write_job(run, 2, build_command("a", 1), build_command("b", 1, a="2-0.0.0"))
    expected = {"other": "1-0.0.3", "a": "2-0.0.0", "b": "2-0.0.1"}
    assert get_results(History.load(run)) == expected
    history.ledger.path.unlink()
    assert get_results(History.load(run)) == expected


def test_late_result_of_reassigned_trial_does_not_count(run):
    write_job(run, 1, build_command("a"))
    write_job(run, 2, is_open=True).commands.append([build_command("a", 1)])
    assert get_results(History.load(run)) == {}


def test_requeued_start_replaces_accepted_result(run):
    job = write_job(run, 1, build_command("a"), is_open=True)
    accept_attempt(run, "a", "1-0.0.0")
    start, end = build_records(0, "a")
    job.open_journal(1, 0).append([start])
    trial = History.load(run).trials["a"]
    assert (trial.result, trial.job.directory.label) == (None, "1-0")
    job.open_journal(1, 0).append([end])
    assert get_results(History.load(run)) == {"a": "1-0.1.0"}


@pytest.mark.parametrize("damage", ["zeroed", "truncated", "truncated and appended"])
def test_lost_command_never_gives_a_result_to_another_trial(run, damage):
    job = write_job(run, 1, *map(build_command, "abc"), is_open=True)
    lines = job.commands.path.read_bytes().splitlines(keepends=True)
    rest = [bytes(9) + lines[2][9:], lines[3]] if damage == "zeroed" else []
    job.commands.path.write_bytes(b"".join(lines[:2] + rest))
    job.commands.append([build_command("d")] if "appended" in damage else [])
    history = History.load(run)
    assert get_results(history) == {"a": "1-0.0.0"}
    assert history.jobs["1-0"].is_damaged


def test_lost_result_is_named_and_set_aside_and_its_name_not_reused(run):
    write_job(run, 1, build_command("other"))
    write_job(run, 2, build_command("a"))
    accept_attempt(run, "a", "2-0.0.0")
    write_model(run, "a")
    shutil.rmtree(run.jobs / "2")
    assert History.load(run).describe_lost_results()[0].endswith("the results of 1 trials")
    messages = []
    for _ in range(2):
        recovery.reset_lost_results(history := History.load(run), 0, messages.append)
        assert history.last_batch_number == 2
    (message,) = messages
    assert str(run.jobs / "2" / "0") in message
    assert [path.parent.name for path in run.trials.rglob("model")] == ["a.replaced-1"]


def test_result_that_becomes_visible_is_not_reset(run, monkeypatch):
    path = write_job(run, 1, build_command("a")).open_journal(0, 0).path
    accept_attempt(run, "a", "1-0.0.0")
    hidden_path = path.rename(run.path / "hidden")
    monkeypatch.setattr(recovery.time, "sleep", lambda seconds: hidden_path.rename(path))
    with pytest.raises(OSError, match="not completely visible"):
        recovery.reset_lost_results(History.load(run), 60, print)
    assert get_results(History.load(run)) == {"a": "1-0.0.0"}


def test_checkpoints_survive_a_retry_but_not_other_inputs(run):
    job = write_job(run, 1, build_command("a"), is_open=True)
    job.commands.append([build_command("b", a="1-0.0.0"), CLOSE_COMMAND])
    job.open_journal(0, 0).append(build_records(1, "b", "error", error="\x1b]0;title\a"))
    write_model(run, "b")
    history = History.load(run)
    assert history.trials["b"].get_failure_reason(0) == r"\x1b]0;title\x07"
    history.reset_trials([history.trials["b"].build_reset_record()])
    recovery.discard_outdated_files(history, [build_command("b", 1, a="1-0.0.0")])
    assert run.get_trial_directory("b").exists()
    recovery.discard_outdated_files(history, [build_command("b", 1, a="2-0.0.0")])
    assert not run.get_trial_directory("b").exists()


def test_truncation_under_a_controller_is_named(run):
    accept_attempt(run, "a", "1-0.0.0")
    history = History.load(run)
    os.truncate(history.ledger.path, 0)
    history.refresh()
    with pytest.raises(OSError, match=r"ledger\.jsonl was truncated"):
        recovery.check_file_sizes(history)


def test_stray_entries_are_ignored(run):
    job = write_job(run, 1, build_command("a"))
    for name in ("1.bak", "01", "1 (copy)", "²", "1/00", "1/0~"):
        shutil.copytree(job.path if "/" in name else job.path.parent, run.jobs / name)
    for name in ("2", "1/1", "1/0/00.0.jsonl", "1/0/._0.0.jsonl", ".DS_Store"):
        (run.jobs / name).write_text("text\n")
    (job.path / "1.0.jsonl").mkdir()
    history = History.load(run)
    assert (list(history.jobs), get_results(history)) == (["1-0"], {"a": "1-0.0.0"})
