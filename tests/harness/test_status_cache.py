"""`status` gives the same answer with the controller's stored summary as without it."""

import os
import shutil
import time
from pathlib import Path

import pytest

import sweep
from sweep.state import run_status, status_cache
from sweep.state.trial_graph import load_graph
from sweep.store.cancellations import write_cancellation
from sweep.store.job_directory import JobDirectory
from sweep.store.run_directory import RunDirectory


def store_summary(run, *, is_final=True):
    graph = load_graph(run)
    summary = run_status.summarise_graph(graph)
    status_cache.write_summary(graph, run.read_launch().number, summary, is_final=is_final)
    return summary


@pytest.fixture
def run(tmp_path):
    stored_path = Path(__file__).with_name("stored") / "format-1"
    return RunDirectory(shutil.copytree(stored_path, tmp_path / "out"))


def test_unchanged_run_is_not_replayed(run, monkeypatch):
    expected = sweep.status(run.path)
    store_summary(run)
    monkeypatch.delattr(run_status, "load_graph")
    assert sweep.status(run.path) == expected


def zero_file(path):
    path.write_bytes(bytes(path.stat().st_size))


CHANGES = {
    "ledger appended": lambda run: run.open_ledger().append([{"e": "other"}]),
    "journal zeroed": lambda run: zero_file(run.jobs / "1/0/0.0.jsonl"),
    "commands truncated": lambda run: os.truncate(run.jobs / "1/0/orders.jsonl", 10),
    "journal added": lambda run: (run.jobs / "2/0/1.0.jsonl").touch(),
    "job added": lambda run: shutil.copytree(run.jobs / "2", run.jobs / "3"),
    "job deleted": lambda run: shutil.rmtree(run.jobs / "1"),
    "launch added": lambda run: shutil.copy(run.launches / "1.json", run.launches / "3.json"),
    "trial cancelled": lambda run: write_cancellation(run, ["5e3fffcab16f0609"]),
    "summary zeroed": lambda run: zero_file(run.status_cache),
    "other release": lambda run: run.status_cache.write_text('{"code": "other"}'),
}


@pytest.mark.parametrize("change", CHANGES)
def test_summary_is_unused_after_any_change(run, change):
    store_summary(run)
    CHANGES[change](run)
    assert status_cache.read_summary(run, has_controller=True) is None


@pytest.mark.parametrize("is_controller_responsive", [True, False])
def test_reader_waits_for_summary_that_includes_new_record(
    run, monkeypatch, is_controller_responsive
):
    store_summary(run, is_final=False)
    journal = JobDirectory(run.jobs / "2/0").open_journal(0, 0)
    journal.append([{"e": "bye", "t": 0}])
    run.open_ledger().append(
        [{"e": "forgive", "trial": "5e3fffcab16f0609", "attempts": ["1-0.0.0"]}]
    )
    expected = run_status.summarise_graph(load_graph(run)) if is_controller_responsive else None

    def step_controller(seconds):
        journal.append([{"e": "bye", "t": 0}])
        store_summary(run, is_final=False)

    if is_controller_responsive:
        monkeypatch.setattr(time, "sleep", step_controller)
    else:
        monkeypatch.setattr(status_cache, "_WAIT_SECONDS", 0.01)
    assert status_cache.read_summary(run, has_controller=False) is None
    assert status_cache.read_summary(run, has_controller=True) == expected


def test_summary_is_unused_after_damage_to_records_that_were_read(run):
    graph, path = load_graph(run), run.jobs / "1/0/0.0.jsonl"
    summary, attributes = run_status.summarise_graph(graph), path.stat()
    zero_file(path)
    os.utime(path, ns=(attributes.st_atime_ns, attributes.st_mtime_ns))
    status_cache.write_summary(graph, run.read_launch().number, summary, is_final=True)
    assert sweep.status(run.path)["stages"] != summary["stages"]
