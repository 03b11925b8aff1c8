"""`trials`, `logs`, `status`, completion and the links, on runs with written journals."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import sweep
from fsaug.cli import app
from sweep.results.selected_links import SelectedLinks
from sweep.state.run_status import summarise_graph
from sweep.state.trial_graph import load_graph
from sweep.store.cancellations import clear_cancellations
from sweep.store.lease import Lease
from sweep.store.run_directory import RunDirectory
from tests.harness.synthetic_study import create_run, simulate_trial


@pytest.fixture(scope="module")
def original_run(tmp_path_factory):
    def simulate(node):
        keys = simulate_trial(node)
        return keys and keys | {"files": True, "megabytes": 1536 + 512 * node.sweep.seed}

    return create_run(tmp_path_factory.mktemp("commands"), simulate)


@pytest.fixture
def run(original_run, tmp_path):
    return RunDirectory(shutil.copytree(original_run.path, tmp_path / "out", symlinks=True))


def call_command(name, run, *arguments):
    result = CliRunner().invoke(app, [name, str(run.path), *arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def list_statuses(run, *filters):
    return [row["status"] for row in sweep.list_trials(run.path, filters)]


def test_trials_prints_a_table_for_each_stage(run):
    ids = [row["trial"][:8] for row in sweep.list_trials(run.path, ["seed=1", "method=adam"])[:3]]
    assert call_command("trials", run, "seed=1", "method=adam").splitlines() == [
        "train",
        "trial     status   seed  method  lr       val     metric.lr  time",
        f"{ids[0]}  running  1     adam    0.1      0.25               20 s",
        f"{ids[1]}  done     1     adam    0.01235  0.9877  0          60 s",
        f"{ids[2]}  waiting  1     adam    1",
        "",
        "score",
        "trial  status   seed  method  time",
        "-      waiting  1     adam",
    ]
    assert call_command("trials", run, "lr=7") == "No trial matches.\n"


def test_top_keeps_best_finished_trials(run):
    rows = json.loads(call_command("trials", run, "method=sgd", "--top", "3", "--json"))
    assert [(row["point"]["lr"], row["selected"]) for row in rows] == [
        (0.0123456, True),
        (0.0123456, True),
        (0.1, False),
    ]
    assert rows[0]["params"]["model"] == {"layers": [1, 2], "bias": True}
    assert rows[0]["dir"].startswith(str(run.trials))
    for filters, top in [(["score"], 1), ([], 0)]:
        with pytest.raises(sweep.StudyError, match="--top"):
            sweep.list_trials(run.path, filters, top=top)


def test_logs_take_filters(run):
    output = call_command("logs", run, "seed=0", "lr=1")
    assert [line for line in output.splitlines() if line[0].isalpha()] == ["sgd 1", "adam 1"]
    assert "lr is too large" in sweep.logs(run.path)
    assert sweep.logs(run.path, "status=waiting") == "No matching trial has started yet."


def test_followed_log_has_each_line_once_and_no_line_of_next_trial(run, monkeypatch):
    lease, graph = Lease.acquire(run), load_graph(run)
    (attempt,) = (a for job in graph.history.jobs.values() for a in job.running.values())
    job_directory = attempt.job.directory
    log_path = job_directory.get_log_path(0, 0, 1)
    record = {"t": 0, "ticket": attempt.assignment_index}
    journal = job_directory.open_journal(0, 0)
    journal.append([record | {"e": "start", "slot": 1, "log": 0}])
    own_parts = ["first\nsec", "ond\n10%\r", "100%\n", "\x1b[2Jlast"]
    end = {"e": "end", "outcome": "error", "error": "Oops", "log": len("".join(own_parts))}
    parts = iter([*own_parts, "\nnext trial\n", None])

    def write_next_part(seconds):
        if (part := next(parts)) is None:
            return journal.append([record | end])
        with log_path.open("a") as log:
            log.write(part)

    monkeypatch.setattr("time.sleep", write_next_part)
    lines = list(sweep.follow_logs(run.path, [attempt.trial_id]))
    lease.end(released=True)
    prefix = f"{attempt.trial_id[:8]}| "
    assert lines[1:-1] == [prefix + text for text in ("first", "second", "100%", "\\x1b[2Jlast")]
    assert lines[-1].endswith("error: Oops")


def test_cancel_takes_unfinished_trials_until_it_is_cleared(run):
    assert "nothing was cancelled" in call_command("cancel", run, "seed=0")
    assert "Cancelled 2 trials" in call_command("cancel", run, "status=waiting")
    assert list_statuses(run, "seed=1", "method=adam") == ["running", "done", *["cancelled"] * 2]
    assert [stage["cancelled"] for stage in sweep.status(run.path)["stages"]] == [1, 1]
    assert sweep.cancel_trials(run.path, ["val<0.5"]) == 1
    (job,) = load_graph(run).history.open_jobs.values()
    assert job.cancelled_indices == set(job.running)  # No controller was there to tell the job.
    end = {"e": "end", "t": 0, "ticket": min(job.running), "outcome": "cancelled"}
    job.directory.open_journal(0, 0).append([end])
    rows = sweep.list_trials(run.path, ["seed=1", "method=adam"])
    assert [row["selected"] for row in rows] == [False, True, False, False]
    assert rows[-1]["trial"] is not None
    assert list_statuses(run, "status=cancelled") == ["cancelled"] * 3
    assert summarise_graph(load_graph(run))["state"] == "stopped"
    clear_cancellations(run)
    assert list_statuses(run, "seed=1", "method=adam") == ["waiting", "done", *["waiting"] * 2]
    with pytest.raises(sweep.StudyError, match="needs a filter"):
        sweep.cancel_trials(run.path, [])


def test_status_has_time_left_and_peak_memory(run, monkeypatch):
    assert sweep.status(run.path)["seconds_left"] is None
    lease, jobs = Lease.acquire(run), load_graph(run).history.jobs.values()
    (attempt,) = (attempt for job in jobs for attempt in job.running.values())
    monkeypatch.setattr("time.time", lambda: attempt.start_time + 20)
    summary, output = sweep.status(run.path), call_command("status", run)
    lease.end(released=True)
    assert summary["seconds_left"] == pytest.approx(40 + 60 + 2)
    assert "60 s a trial, peak memory 2.0G" in output
    assert "Time left: about 2 min" in output


def list_links(run):
    paths = sorted(path for path in run.selected.rglob("*") if path.is_symlink())
    return {str(path.relative_to(run.selected)): path.resolve() for path in paths}


def test_links_follow_the_selection(run):
    SelectedLinks().update(load_graph(run))
    expected = sweep.Results(run.path).selected("train", 0, method="adam").dir
    assert list_links(run)["train/method=adam/seed=0"] == expected
    assert len(list_links(run)) == 6
    (run.selected / "train" / "notes.txt").write_text("the user's")
    graph = load_graph(run)
    graph.history.reset_trials([graph.nodes[expected.parent.name].history.build_reset_record()])
    SelectedLinks().update(load_graph(run))
    assert not any("adam" in path for path in list_links(run))
    assert sorted(p.name for p in (run.selected / "train").iterdir()) == ["method=sgd", "notes.txt"]


@pytest.mark.parametrize(
    ("study_name", "expected"),
    [("daily", "daily-fsaug-"), ("-a b/é\n#x", "a-b-x-fsaug-"), ("é", "fsaug-")],
)
def test_job_name_starts_with_study_name(run, study_name, expected):
    assert run.format_job_name(study_name, "1").startswith(expected)
    job_prefix = run.job_prefix
    run.marker.unlink()
    assert RunDirectory(run.path).job_prefix == job_prefix


def test_bash_completes_commands_and_filters(run):
    script = """
        eval "$(_FSAUG_COMPLETE=source_bash fsaug)"
        function=$(complete -p fsaug | awk '{print $(NF-1)}')
        complete_words() {
            COMP_WORDS=(fsaug "$@"); COMP_CWORD=$#; $function fsaug; echo "${COMPREPLY[*]}"
        }
        complete_words tri
        complete_words logs out s
        complete_words cancel out train method = a
        complete_words trials absent s
        complete_words run study.yaml --out out --redo tr
    """
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    output = subprocess.check_output(
        ["bash", "-c", script], cwd=run.path.parent, env=environment, text=True
    )
    lines = output.splitlines()
    assert [lines[0], *lines[2:]] == ["trials", "adam", "", "train train.lr="]
    assert {"score", "seed=", "shots=", "status="} <= set(lines[1].split())
