"""examples/own-code and docs/own-code.md."""

import contextlib
import difflib
import runpy
import shlex
import shutil

import psutil
import pytest
import torch

import sweep
from tests.harness.test_docs import ROOT, read_code_blocks
from tests.harness.workspace import Workspace, wait_until

EXAMPLE = ROOT / "examples/own-code"


def test_documented_diff_matches_example():
    plain, swept = (
        [line.strip() for line in (EXAMPLE / name).read_text().splitlines() if line]
        for name in ("plain.py", "train.py")
    )

    def get_added_lines(lines):
        return [line[1:].strip() for line in lines if line.startswith("+")]

    documented = get_added_lines(read_code_blocks("own-code.md", "diff")[0].splitlines())
    assert documented == get_added_lines(difflib.ndiff(plain, swept))
    assert len(documented) == 13
    assert read_code_blocks("own-code.md", "yaml") == [(EXAMPLE / "study.yaml").read_text()]


@pytest.mark.chaos
def test_killed_and_resumed_two_rank_run_matches_plain_script(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path / "examples/own-code")
    run, status = (
        shlex.split(line)[1:] for line in read_code_blocks("own-code.md", "sh")[0].splitlines()
    )
    run += ["stages.fit.params.epochs=30", "seeds=[0,1]", "checkpoint_seconds=0"]
    with contextlib.closing(Workspace(tmp_path)) as workspace:
        workspace.out = tmp_path / "runs/diabetes"
        command = workspace.start(*run)
        wait_until(lambda: list(workspace.out.glob("trials/*/*/checkpoint_*")))
        for process in [command, *workspace.list_processes()]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        command.wait()
        wait_until(lambda: not workspace.list_processes())
        workspace.call(*run)
        assert "finished" in workspace.call(*status)

    results = sweep.Results(workspace.out)
    assert len(results.trials) == 4
    assert results.trials.attempts.max() == 2
    train = runpy.run_path(EXAMPLE / "plain.py")["train"]
    for trial in results.trials.itertuples():
        with torch.random.fork_rng(devices=[]):
            train({"lr": trial.lr, "epochs": 30}, trial.seed, tmp_path)
        swept, plain = (torch.load(directory / "model.pt") for directory in (trial.dir, tmp_path))
        torch.testing.assert_close(swept, plain, atol=1e-3, rtol=0)


def test_stage_annotation_imported_only_for_type_checking_is_accepted(tmp_path):
    (tmp_path / "typed_stage.py").write_text(
        "from typing import TYPE_CHECKING\n"
        "from pydantic import BaseModel\n"
        "if TYPE_CHECKING:\n"
        "    from sweep import Trial\n"
        "class Params(BaseModel):\n"
        "    x: int = 3\n"
        "def double(trial: Trial, params: Params):\n"
        "    return {'y': 2 * params.x}\n"
    )
    (tmp_path / "study.yaml").write_text("stages: {double: {run: 'typed_stage:double'}}")
    results = sweep.run(sweep.load_study(tmp_path / "study.yaml"), tmp_path / "out", quiet=True)
    assert list(results.trials.y) == [6]
