"""`Results`, `fsaug report` and the TensorBoard export, on real runs."""

import base64
import json
import re
import zlib

import pytest
from scipy import stats

import sweep
from sweep.state.curves import _sample_lines
from tests.harness.workspace import Workspace

SECRET = "hunter2-secret"
STAGES = """
    import pydantic

    class Params(pydantic.BaseModel):
        token: pydantic.SecretStr
        variant: str
        gain: float
        width: int

    def fit(trial, params: Params):
        print("logging in with", params.token.get_secret_value())
        for index in range(8):
            trial.report(index / 8, loss=8 - index, note=params.token.get_secret_value())
        return {"loss": 1, "count": 2**60 + 1}

    def score(trial):
        gain = trial.inputs["fit"].params["gain"]
        return {"score": trial.seed + gain * (1 + trial.seed**2 / 10)}
"""


def run_study(workspace, name, gain, seeds, variants):
    fit = {
        "run": "stages:fit",
        "params": {"token": SECRET, "gain": gain},
        "across": {"variant": variants},
        "space": {"width": {"grid": [4]}},
        "select": {"metric": "loss", "mode": "min"},
    }
    workspace.write_study(
        {"fit": fit, "score": {"run": "stages:score", "needs": "fit"}}, seeds=seeds
    )
    workspace.call("run", "study.yaml", "--out", name)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A workspace with the runs `old` and `new`, which share the seeds 1, 2 and 3."""
    workspace = Workspace(tmp_path_factory.mktemp("results"))
    workspace.write("stages.py", STAGES)
    run_study(workspace, "old", 0, [0, 1, 2, 3], ["NA", "-O2"])
    run_study(workspace, "new", 1, [1, 2, 3], ["NA"])
    yield workspace
    workspace.close()


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_trial_details(directory):
    page = (directory / "report.html").read_text(encoding="utf-8")
    chunks = json.loads(re.search('id="page-data">(.*?)</script>', page)[1])["chunks"]
    return [trial for c in chunks for trial in json.loads(zlib.decompress(base64.b64decode(c)))]


def test_frames_keep_types_and_write_nothing(runs):
    results, files = sweep.Results(runs.directory / "old"), read_files(runs.directory / "old")
    trials = results.trials.set_index("stage")
    assert set(trials.loc["fit", "count"]) == {2**60 + 1}
    assert trials.width.dtype == trials["fit.width"].dtype == "Int64"
    assert set(trials.loc["score", "fit.width"]) == {4}
    assert list(results.curves)[:4] == ["trial", "stage", "seed", "step"]
    assert results.curves.groupby(["variant", "seed", "width"]).size().tolist() == [8] * 8
    summary = results.summary.query("metric == 'score'")
    assert list(zip(summary.variant, summary["mean"], strict=True)) == [("NA", 1.5), ("-O2", 1.5)]
    assert read_files(runs.directory / "old") == files


def test_page_has_trial_details_and_no_output_has_secret(runs):
    results = sweep.Results(runs.directory / "old")
    details = read_trial_details(results.report_dir)
    assert details[0]["log"] == "logging in with **********"
    assert details[0]["curves"] == [["loss", [i / 8 for i in range(8)], list(range(8, 0, -1))]]
    files = read_files(results.report_dir) | read_files(sweep.export_curves(results.dir))
    frames = results.trials.to_csv() + results.curves.to_csv()
    assert SECRET not in repr(files) + repr(details) + frames


def test_tensorboard_gets_hyperparameters_and_distinct_fractional_steps(runs):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.plugins.hparams import metadata

    root = sweep.export_curves(runs.directory / "new")
    events = EventAccumulator(str(next(root.glob("fit/seed=1_*")))).Reload()
    assert [event.step for event in events.Scalars("loss (step x 1000)")] == [*range(0, 1000, 125)]
    (content,) = events.PluginTagToContent("hparams").values()
    values = metadata.parse_session_start_info_plugin_data(content).hparams
    assert (values["width"].number_value, values["variant"].string_value) == (4, "NA")
    events = EventAccumulator(str(next(root.glob("score/seed=1_*")))).Reload()
    assert events.Scalars("result/score")[0].value == pytest.approx(2.1)


def test_report_compares_runs_on_common_seeds_with_overrides(runs):
    files = read_files(runs.directory / "old" / "report")
    output = runs.call("report", "old", "new", "report.better.score=higher", "report.digits=1")
    assert "paired by seed, new is better than old by 1.5" in " ".join(output.split())
    text = (runs.directory / "old/comparisons/new/report.md").read_text(encoding="utf-8")
    assert re.search(rf"3 of 3 +\| +{stats.ttest_1samp([1.1, 1.4, 1.9], 0).pvalue:.3f}", text)
    assert "Gaps and failures" not in text
    assert read_files(runs.directory / "old" / "report") == files


@pytest.mark.parametrize(
    ("others", "overrides", "expected_message"),
    [
        ([], ["seeds=[0]"], "only overrides like report.KEY=VALUE"),
        ([], ["report.digts=1"], "report.digts: unknown key; did you mean digits"),
        ([], ["report.baseline=x"], "report.baseline: .* use one of NA, -O2"),
        (["old"], [], "given twice"),
    ],
)
def test_report_rejects_invalid_arguments(runs, others, overrides, expected_message):
    paths = [runs.directory / name for name in ["old", *others]]
    with pytest.raises(sweep.StudyError, match=expected_message):
        sweep.report(*paths, overrides=overrides)


def test_curve_sample_keeps_ends_of_each_metric():
    points = [{"step": i, "metrics": {"top5" if i % 2 else "top1": i / 7}} for i in range(2000)]
    points.insert(777, {"step": 776, "metrics": {"rare": 1e-9}})
    lines = [json.dumps(point).encode() for point in points]
    steps = {}
    for point in map(json.loads, _sample_lines(lines, 10)):
        steps.setdefault(*point["metrics"], []).append(point["step"])
    ends = {name: (len(values), values[0], values[-1]) for name, values in steps.items()}
    assert ends == {"top1": (10, 0, 1998), "top5": (10, 1, 1999), "rare": (1, 776, 776)}
