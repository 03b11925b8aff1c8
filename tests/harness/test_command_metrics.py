"""The curve and result that a command's output and files give, over one or more attempts."""

import json
import math
import signal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sweep
from sweep.planning.planner import build_plan
from sweep.store.job_config import StageConfig
from sweep.worker.command_metrics import CommandMetrics, InvalidMetricsError
from sweep.worker.command_stage import CommandError, CommandRunner
from sweep.worker.local_trial import LocalTrial, build_local_command
from sweep.worker.metric_files import MetricFile

PATTERN = {"pattern": r"step (?P<step>\d+) val (?P<val>\S+)"}
SELECT = {"metric": "val", "mode": "min"}


def plan_stage(workspace, metrics, command="bash script.sh {dir}", **stage):
    workspace.write("script.sh", "")
    path = workspace.write_study({"fit": {"command": command, "metrics": metrics} | stage})
    plan = build_plan(sweep.load_study(path), workspace.out, None).plan
    return StageConfig.from_plan(plan.stages["fit"])


def create_trial(directory, stage):
    return LocalTrial(build_local_command("id", "fit", 0, {}), stage, directory)


def run_script(workspace, stage, script):
    """Run one more attempt of the workspace's trial, in which the command runs `script`."""
    workspace.write("script.sh", script)
    trial = create_trial(workspace.out, stage)
    CommandRunner(trial, str(workspace.directory)).run()
    return trial


def get_curve(trial, name="val"):
    return [(r["step"], r["metrics"][name]) for r in trial.channel.reports if name in r["metrics"]]


def test_pattern_reads_both_streams_progress_bars_and_colours(workspace):
    patterns = [PATTERN["pattern"], r"test (?P<test>[\d.]+)|note (?P<note>\w+)"]
    stage = plan_stage(workspace, {"pattern": patterns})
    script = r"""
        printf 'step 1 val 0.5,\r\033[32mstep 2 val \033[1m25%%\033[0m\r\n\377 unrelated\n'
        printf 'step 3 val tensor(1e-3)\nnote good\ntest 7.5e-05'
    """
    trial = run_script(workspace, stage, script)
    assert get_curve(trial) == [(1, 0.5), (2, 25), (3, 0.001)]
    assert trial.metrics == {"val": 0.001, "note": "good", "test": 7.5e-5}
    assert get_curve(run_script(workspace, stage, "echo step 4 val 1 >&2"))[-1] == (4, 1)


def test_truncated_output_line_is_no_value(workspace):
    stage = plan_stage(workspace, PATTERN)
    with pytest.raises(CommandError) as raised:
        run_script(workspace, stage, r"printf 'step 1 val 0.75\nstep 2 val 0.1'; kill -KILL $$")
    assert raised.value.signal_number == signal.SIGKILL
    assert get_curve(run_script(workspace, stage, "echo nothing left to do")) == [(1, 0.75)]


@pytest.mark.parametrize(
    ("metrics", "script", "expected_message"),
    [
        (PATTERN, "echo epoch 1: val=3", "matched no line of output, such as 'epoch 1: val=3'"),
        (PATTERN, "echo step 1 val 0,53", "val is '0,53', which is not a number"),
        ({"file": "a.csv"}, "touch $1/b.csv", "wrote no metrics.file a.csv .* it wrote b.csv"),
        ({"file": "a.csv"}, "echo step,val > $1/a.csv", "a.csv has no rows"),
        ({"file": "a.csv"}, "echo 1,2 > $1/a.csv", "no header"),
        ({"file": "a.csv"}, r"printf 'step,val\n1,2\n2,0,5\n' > $1/a.csv", "3 cells for 2 columns"),
        ({"file": "a.csv"}, r"printf 'step,loss\n1,2\n' > $1/a.csv", "val, but .* gave only loss"),
        ({"file": "a.jsonl"}, """echo "{'val': 1}" > $1/a.jsonl""", "not valid JSON"),
    ],
)
def test_missing_metrics_name_the_cause(workspace, metrics, script, expected_message):
    with pytest.raises(InvalidMetricsError, match=expected_message):
        run_script(workspace, plan_stage(workspace, metrics, select=SELECT), script)


def test_failure_quotes_the_error_line_even_in_a_pipeline(workspace):
    stage = plan_stage(workspace, None, "bash script.sh | cat")
    script = "echo 'KeyError: lr' >&2; echo 'Set HYDRA_FULL_ERROR=1' >&2; exit 3"
    with pytest.raises(CommandError, match=r"exited with status 3: KeyError: lr$"):
        run_script(workspace, stage, script)


def test_early_stop_signals_the_script_and_ignores_later_steps(workspace):
    patterns = [PATTERN["pattern"], r"accuracy (?P<accuracy>\S+)"]
    stage = plan_stage(workspace, {"pattern": patterns}, select=SELECT, stop={"patience": 2})
    script = """
        trap 'echo saved > $1/signal.txt; exit 1' TERM
        for step in 1 2 3 4 5; do echo step $step val $((step % 5)); echo accuracy $step; done
        sleep 600 & wait
    """
    trial = run_script(workspace, stage, script)
    assert get_curve(trial) == [(1, 1), (2, 2), (3, 3)]
    assert trial.metrics == {"val": 3, "accuracy": 3}
    assert (trial.dir / "signal.txt").read_text() == "saved\n"


def test_early_stop_kills_a_script_that_ignores_the_signal(workspace):
    stage = plan_stage(workspace, PATTERN, select=SELECT, grace="0.2s")
    trial = run_script(workspace, stage, "trap '' TERM; echo step 1 val nan; sleep 600")
    assert math.isnan(trial.metrics["val"])


def test_early_stop_waits_for_a_file_that_is_being_saved(workspace):
    script = """
        exec 3> $1/model.pt; echo step 1 val nan; sleep 0.4; echo whole >&3; exec 3>&-
        sleep 600
    """
    trial = run_script(workspace, plan_stage(workspace, PATTERN, select=SELECT), script)
    assert (trial.dir / "model.pt").read_text() == "whole\n"


ROWS = [(1, {"val": 0.5}), (2, {"val": 0.25})]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "step,val\n1,0.5\n2,0.25", ROWS),
        ("a.csv", '\ufeff"step", "val"\r\n1, 0.5\r\n\r\n2, 2.5e-1\r\n', ROWS),
        ("a.csv", "Run of today\n# note\n,step,val\n0,1,0.5,\n,step,val\n1,2,0.25\n,,\n", ROWS),
        ("a.csv", "Epoch;val\n-;-\n1;0,5\n2;0,25\n", ROWS),
        ("a.tsv", "iter\tval\tother\n1\t0.5\tNA\n2\t0.25\t\n", ROWS),
        ("a.csv", 'step,note\n1,"a,\nb"\n', [(1, {"note": "a,\nb"})]),
        ("a.csv", "epoch,step,val\n0,9,1\n", [(9, {"epoch": 0, "val": 1})]),
        ("log.txt", '{"step": 1, "val": "0.5"}\nsaved\n{"step": 2, "val": 0.25}\n{"step": 3', ROWS),
        ("a.jsonl", '{"step": 1, "a": {"b": 1}, "c": null, "d": [1]}\n', [(1, {"a.b": 1})]),
        ("a.json", '{"step": 1, "val": 0.5}\n{"step": 2, "val": 0.25}\n', ROWS),
        ("a.json", '[\n{"step": 1, "val": 0.5},\n{"step": 2, "val": 0.25}\n]', ROWS),
        ("a.json", '{"step": [1, 2], "val": [0.5, 0.25]}', ROWS),
        ("a.json", '{\n  "val": 0.5\n}\n', [(None, {"val": 0.5})]),
    ],
)
def test_file_gives_the_same_rows_however_it_arrives(tmp_path, name, content, expected):
    path, encoded = tmp_path / name, content.encode()
    for block_size in (len(encoded), 1):
        file, rows = MetricFile(path, None), []
        for length in range(block_size, len(encoded) + 1, block_size):
            path.write_bytes(encoded[:length])
            rows += file.read_rows()
        rows += file.read_rows(is_complete=True)
        assert [(row.step, row.metrics) for row in rows] == expected
        assert file.error is None


def test_value_that_recurs_at_one_step_is_the_last(workspace):
    script = "for value in 1 1 2 1; do echo step 5 val $value; done"
    trial = run_script(workspace, plan_stage(workspace, PATTERN), script)
    assert get_curve(trial) == [(5, 1), (5, 2), (5, 1)]


def test_file_with_only_the_latest_value_gives_each_version(workspace):
    stage = plan_stage(workspace, {"file": "a.json"})
    for values, expected in [([1, 2, 1, 2], [1, 2, 1, 2]), ([1], [1])]:
        trial = create_trial(workspace.out, stage)
        metrics = CommandMetrics(trial, stage.command.metrics)
        for value in values:
            (trial.dir / "next").write_text(json.dumps({"val": value}))
            (trial.dir / "next").replace(trial.dir / "a.json")
            metrics.report_rows()
        metrics.report_rows(is_complete=True, is_final=True)
        assert get_curve(trial) == list(enumerate(expected, 1))


class SimulatedScript:
    """Writes the metrics of the steps that it is told, in one of the ways that scripts do."""

    def __init__(self, style, metrics, directory, curve):
        self.style, self.metrics, self.curve = style, metrics, curve
        index = len(list(directory.glob("version_*"))) + 9 if style == "versions" else 0
        self.path = directory / f"version_{index}" / ("a.jsonl" if style == "json" else "a.csv")
        self.path.parent.mkdir(exist_ok=True)
        if style == "truncate":
            self.path.write_text("")
        if style in ("append", "truncate", "versions"):
            self.append_text("step,val\n")

    def append_text(self, text):
        with self.path.open("a") as file:
            file.write(text)

    def write_step(self, step, value, is_truncated=False):
        text = (
            json.dumps({"step": step, "val": value}) if self.style == "json" else f"{step},{value}"
        )
        text = text[:-2] if is_truncated else f"{text}\n"
        if self.style == "pattern":
            self.metrics.match_lines([] if is_truncated else [f"step {step} val {value}"])
        elif self.style == "rewrite":
            earlier_rows = "".join(f"{s},{v}\n" for s, v in self.curve if s < step)
            self.path.write_text(f"step,val\n{earlier_rows}{text}")
        else:
            self.append_text(text)


ATTEMPTS = st.lists(
    st.tuples(st.integers(0, 3), st.lists(st.sampled_from([0.125, 0.375]), min_size=1, max_size=5)),
    min_size=1,
    max_size=4,
)


@pytest.mark.parametrize("style", ["pattern", "json", "append", "truncate", "rewrite", "versions"])
def test_resumed_script_has_the_curve_of_its_last_lineage(workspace, tmp_path_factory, style):
    stage = plan_stage(workspace, PATTERN if style == "pattern" else {"file": "version_*/a.*"})

    @settings(derandomize=True, max_examples=30, deadline=None)
    @given(ATTEMPTS, st.integers(1, 4))
    def check_attempts(attempts, poll_interval):
        directory, curve, last_step = tmp_path_factory.mktemp("run"), [], 0
        for index, (repeated_count, values) in enumerate(attempts):
            trial = create_trial(directory, stage)
            metrics = CommandMetrics(trial, stage.command.metrics)
            script = SimulatedScript(style, metrics, trial.dir, curve)
            del curve[max(0, len(curve) - repeated_count) :]
            if index == len(attempts) - 1:  # The last attempt gets at least as far as any other.
                values = [*values, *[0.625] * (last_step - len(curve) - len(values))]
            for value in values:
                curve.append((len(curve) + 1, value))
                script.write_step(*curve[-1])
                if len(curve) % poll_interval == 0:
                    metrics.report_rows()
            last_step = max(last_step, len(curve))
            if index < len(attempts) - 1:
                script.write_step(len(curve) + 1, 0.875, is_truncated=True)
        metrics.report_rows(is_complete=True, is_final=True)
        assert get_curve(trial) == curve

    check_attempts()
