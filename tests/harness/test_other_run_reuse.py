"""`--reuse`, which copies trials from another run directory."""

import json
import shutil
from pathlib import Path

import pytest

import sweep
from sweep.commands import trial_import
from sweep.hashing import hash_content
from tests.harness.counted_study import count_once, read_values

STORED = Path(__file__).with_name("stored")


def test_reuse_takes_matching_trials_and_outlives_the_source(counted, capsys):
    base = counted.workspace.directory / "base"
    original = counted.run(out=base)
    counted.pop_executions()
    for path in [base, *base.rglob("*")]:
        if not path.is_symlink():
            path.chmod(path.stat().st_mode & ~0o222)
    content_hash, original_curves = hash_content(base), original.curves
    changes = "score.scale=3", "train.x={grid: [1, 2, 5]}"
    estimate = sweep.plan(counted.load(*changes), "out", reuse=[base])
    assert [(stage.done, stage.to_run) for stage in estimate.stages] == [(2, 1), (0, 1)]
    assert not counted.workspace.out.exists()

    counted.run(*changes, "seeds=[0,1]", reuse=[base])
    new_seed = [("train", 1, 1), ("train", 1, 2), ("train", 1, 5), ("score", 1, None)]
    assert counted.pop_executions() == count_once(("train", 0, 5), ("score", 0, None), *new_seed)
    assert "took 2 trials: 2 of train" in capsys.readouterr().err
    assert hash_content(base) == content_hash
    for path in [base, *base.rglob("*")]:
        if not path.is_symlink():
            path.chmod(0o700)
    shutil.rmtree(base)

    results = counted.run("seeds=[0,1]")
    assert counted.pop_executions() == count_once(("score", 0, None), ("score", 1, None))
    assert read_values(results) == {0: 0, 1: 10}
    selected = results.selected("train", 0)
    assert Path(selected.metrics["path"]) == selected.dir / "weights"
    columns, curves = ["x", "step", "loss"], results.curves.query("seed == 0")
    assert sorted(curves[columns].values.tolist()) == sorted(
        original_curves[columns].values.tolist()
    )
    assert "trained 2" in sweep.logs("out", selected.id)
    assert any("took 2 trials" in line for line in sweep.history("out")[0]["changes"])
    counted.edit_source("OFFSET = 0", "OFFSET = 1")
    with pytest.raises(sweep.StudyError, match=r"the code of train.* has changed.*stages\.py"):
        counted.run()


def test_reuse_refuses_changed_code_data_files_and_inputs(counted, capsys):
    counted.workspace.write("data.txt", "1")
    counted.write(data="data.txt")
    counted.run(out="base")
    weights = counted.run(out="base", redo=["train"]).selected("train", 0).dir / "weights"

    def count_done(*overrides, out="new", **options):
        estimate = sweep.plan(counted.load(*overrides), out, reuse="base", **options)
        return [stage.done for stage in estimate.stages], "\n".join(estimate.notes)

    summary = f"--reuse {Path('base').resolve()}: would take 3 trials: 2 of train, 1 of score"
    assert count_done() == ([2, 1], summary)
    assert count_done(redo=["train"])[0] == [0, 0]
    counted.workspace.write("other.txt", "2")
    counts, notes = count_done("data=other.txt")
    assert counts == [0, 0]
    assert "its data differs" in notes
    weights.write_text("9")
    counts, notes = count_done()
    assert counts == [1, 0]
    assert "files are missing or have changed" in notes
    weights.write_text("0")
    counted.edit_source('["scale"]', '["scale"] + 1')
    counts, notes = count_done()
    assert counts == [2, 0]
    assert "1 of score are not taken, because their code differs: stages.py" in notes
    counted.edit_source('["scale"] + 1', '["scale"]')

    # The source's `score` was made from its own training, which may have given another model.
    shutil.copytree("base", "own", symlinks=True)
    counted.run(out="own", redo=["train:x=2"], only=["train"])
    counts, notes = count_done(out="own")
    assert counts == [2, 0]
    for path, message in [("absent", "--reuse: absent holds no run"), ("base", "own directory")]:
        with pytest.raises(sweep.StudyError, match=message):
            counted.run(out="base", reuse=[path])


@pytest.mark.chaos
def test_reuse_replaces_unfinished_trials_and_survives_a_crash(counted, monkeypatch):
    counted.run(out="base")
    monkeypatch.setenv("FAILING_X", "2")
    counted.run(only=["train,x=2"])
    counted.pop_executions()

    def crash(run):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trial_import, "complete_import", crash)
        counted.run("train.x={grid: [1, 2, 5]}", reuse=["base"])
    shutil.rmtree("base")
    # `score` is taken before the selection that it depends on is known.
    results = counted.run("train.x={grid: [1, 2, 5]}")
    assert counted.pop_executions() == count_once(("train", 0, 5))
    assert results.ok
    assert read_values(results) == {0: 0}


@pytest.mark.chaos
def test_reuse_reads_format_1_search_without_unpickling(workspace, monkeypatch):
    monkeypatch.setattr("sweep.controller.control_loop.write_report", lambda path: "")
    source = shutil.copytree(STORED / "format-1-search", workspace.directory / "base")
    launch = json.loads((source / "launches" / "1.json").read_text())
    stage = launch["blueprint"]["stages"]["fit"]
    stage["packed_scheduler"] = stage["sweeps"][0]["packed"] = "not a pickle"
    (source / "launches" / "1.json").write_text(json.dumps(launch))
    shutil.copy(next(source.glob("code/*/stage-code/stages.py")), workspace.directory)
    study = sweep.load_study(workspace.write("study.yaml", launch["blueprint"]["text"]))
    stored = sweep.Results(source).trials.query("status == 'done'")

    results = sweep.run(study, "out", reuse=[source], quiet=True)
    executed = {line.split()[0] for line in Path("steps.log").read_text().splitlines()}
    assert len(executed) == 10
    assert not executed & set(stored.trial)
    assert results.ok
    shutil.rmtree(source)
    copies = results.trials.set_index("trial").loc[stored.trial]
    assert copies.loss.tolist() == stored.loss.tolist()
    assert all((Path(path) / "weights").exists() for path in copies.dir)
    assert not list(Path("out").rglob("*.pickle"))
