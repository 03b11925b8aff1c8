import contextlib

import pytest

from tests.harness.counted_study import CountedStudy
from tests.harness.workspace import Workspace


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with contextlib.closing(Workspace(tmp_path)) as workspace:
        yield workspace


@pytest.fixture
def counted(workspace, tmp_path_factory, monkeypatch):
    """A `CountedStudy`. In-process runs skip the report, which takes most of their time."""
    log_path = tmp_path_factory.mktemp("executions") / "executions.log"
    monkeypatch.setenv("EXECUTION_LOG", str(log_path))
    monkeypatch.setattr("sweep.controller.control_loop.write_report", lambda path: "")
    return CountedStudy(workspace, log_path)
