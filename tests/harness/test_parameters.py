"""The parameters that a stage function receives."""

import os
import re
from pathlib import Path

import pytest

import sweep
from sweep.commands.launch_checks import check_study
from sweep.planning.input_files import InputHasher, check_files
from sweep.state.history import History
from sweep.state.trial_graph import TrialGraph
from sweep.store.run_directory import RunDirectory

STAGES = """
    from pathlib import Path
    from typing import Annotated, Any

    import pydantic

    def echo(trial):
        upstream = [source.params for source in trial.inputs.values()]
        return {"seen": repr(trial.params), "upstream": repr(upstream), "loss": 0}
"""


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    """Omit the report at the end of a run, which takes longer than these trials."""
    monkeypatch.setattr("sweep.controller.control_loop.write_report", lambda _: "")


def load_stages(workspace, stages, *overrides, code=""):
    workspace.write("stages.py", STAGES + code)
    workspace.write("study.yaml", f"report: {{default_figures: false}}\nstages: {stages}")
    return sweep.load_study("study.yaml", overrides)


def run_stages(workspace, stages, *overrides, code=""):
    study = load_stages(workspace, stages, *overrides, code=code)
    results = sweep.run(study, workspace.out, quiet=True)
    assert results.ok
    return results.trials


def run_typed(workspace, fields, params):
    """Run a stage whose model has the class body `fields`, and return its trial's row."""
    body = "\n".join(f"        {line}" for line in fields)
    code = f"""
    class Params(pydantic.BaseModel):\n{body}

    def typed(trial, params: Params):
        return {{"seen": repr(dict(params))}}
    """
    stages = f"{{fit: {{run: stages:typed, params: {params}}}}}"
    return run_stages(workspace, stages, code=code).iloc[0]


@pytest.mark.parametrize("search", ["", "search: optuna, samples: 2,"])
def test_dotted_and_number_keys_reach_stage_and_its_dependents(workspace, search):
    stages = f"""{{
        fit: {{
            run: stages:echo, select: {{metric: loss, mode: min}}, {search}
            params: {{a.b: 1, scale: {{x.w: 1, x: 2}}, weights: {{0: 1, 0.5: 2, '7': 3}}}},
            space: {{scale: {{y.w: {{choice: [4]}}}}, weights: {{1: {{choice: [{{2: 5}}]}}}}}}}},
        score: {{run: stages:echo, needs: fit}}}}"""
    overrides = ["stages.fit.params.scale.x.w=8", "stages.fit.params.weights.0.5=9"]
    trials = run_stages(workspace, stages, *overrides)
    expected = {
        "a": {"b": 1},
        "scale": {"x.w": 8, "x": 2, "y.w": 4},
        "weights": {0: 1, 0.5: 9, "7": 3, 1: {2: 5}},
    }
    assert trials.seen.iloc[0] == repr(expected)
    assert trials.upstream.iloc[-1] == repr([expected])


def test_model_converts_keys_to_its_own_types(workspace):
    fields = ["names: dict[str, int]", "numbers: dict[int, int]", "scale: dict[str, int]"]
    row = run_typed(workspace, fields, "{names: {0: 1}, numbers: {0: 1}, scale: {x.w: 1}}")
    assert row.seen == repr({"names": {"0": 1}, "numbers": {0: 1}, "scale": {"x.w": 1}})


def test_model_with_nested_fields_accepts_dotted_key_as_path(workspace):
    row = run_typed(workspace, ["net: dict[str, dict[str, int]]"], "{net: {head.width: 1}}")
    assert row.seen == repr({"net": {"head": {"width": 1}}})


def test_number_keys_outside_parameters_are_names_and_yaml_round_trips(workspace):
    stages = "{1: {run: stages:echo, params: {2: {3: 4}}, variants: {k: {5: {}}}}}"
    study = load_stages(workspace, stages)
    (point,) = check_study(study).plan.stages["1"].sweeps[0].points
    assert point.params == {"k": "5", "2": {"3": 4}}
    copy = sweep.load_study(workspace.write("copy.yaml", study.as_yaml()))
    assert copy.stages["1"].params == {"2": {3: 4}}


def test_nested_keys_with_one_dotted_name_are_rejected(workspace):
    workspace.write("stages.py", STAGES)
    params = {"a": {"b.c": 1, "b": {"c": 2}}}
    study = sweep.Study(stages={"fit": {"run": "stages:echo", "params": params}})
    with pytest.raises(sweep.StudyError, match=r"params\.a\.b\.c: two nested keys"):
        check_study(study)


def get_trial_id(workspace, function, params):
    code = """
    class Inner(pydantic.BaseModel):
        a: int
        b: int

    class Params(pydantic.BaseModel):
        ops: list[dict[str, int]] = []
        inner: Inner | None = None

    def typed(trial, params: Params): ...
    """
    stages = f"{{fit: {{run: stages:{function}, params: {params}}}}}"
    plan = check_study(load_stages(workspace, stages, code=code)).plan
    (trial_id,) = TrialGraph(plan, History(RunDirectory("nowhere"))).nodes
    return trial_id


@pytest.mark.parametrize(
    ("function", "first", "second", "is_same"),
    [
        ("echo", "{ops: {a: 1, b: 2}}", "{ops: {b: 2, a: 1}}", False),
        ("echo", "{ops: {0: 1}}", "{ops: {'0': 1}}", False),
        ("echo", "{x: {a: 1, b: 2}, y: [1]}", "{y: [1], x: {a: 1, b: 2}}", True),
        ("typed", "{ops: [{a: 1, b: 2}]}", "{ops: [{b: 2, a: 1}]}", False),
        ("typed", "{inner: {a: 1, b: 2}}", "{inner: {b: 2, a: 1}}", True),
    ],
)
def test_trial_id_depends_on_keys_of_dicts_only(workspace, function, first, second, is_same):
    first_id, second_id = (get_trial_id(workspace, function, p) for p in (first, second))
    assert (first_id == second_id) == is_same


PERCENT = "Annotated[float, pydantic.AfterValidator(lambda v: v / 100)]"
FROM_CONTEXT = "pydantic.AfterValidator(lambda v, info: v + 1 if info.context else v)"


@pytest.mark.parametrize(
    ("fields", "params", "expected"),
    [
        ([f"a: {PERCENT}", f"b: {PERCENT} = 0.5"], "{a: 20}", {"a": 0.2, "b": 0.5}),
        (
            [f"a: {PERCENT}", f"b: Annotated[int, {FROM_CONTEXT}]"],
            "{a: 20, b: 1}",
            {"a": 0.2, "b": 2},
        ),
        (
            ["a: Annotated[list, pydantic.BeforeValidator(lambda v: v.split('-'))]"],
            "{a: x-y}",
            {"a": ["x", "y"]},
        ),
        (["a: int = pydantic.Field(0, validation_alias='b')"], "{b: 1}", {"a": 1}),
        (["a: int = pydantic.Field(0, exclude=True)"], "{a: 1}", {"a": 1}),
        (["a: Annotated[int, pydantic.PlainSerializer(lambda v: -v)]"], "{a: 1}", {"a": 1}),
        (["a: dict[Any, int]"], "{a: {0: 1}}", {"a": {0: 1}}),
        (["a: Path = './out/'"], "{}", {"a": Path("out")}),
    ],
    ids=["converts", "context", "parses", "alias", "excluded", "serialiser", "keys", "default"],
)
def test_stage_receives_the_model_that_planning_validated(workspace, fields, params, expected):
    assert run_typed(workspace, fields, params).seen == repr(expected)


def test_excluded_field_is_part_of_trial_id(workspace):
    fields = ["a: int = pydantic.Field(0, exclude=True)"]
    assert [run_typed(workspace, fields, f"{{a: {a}}}").seen for a in (1, 2)] == [
        "{'a': 1}",
        "{'a': 2}",
    ]


def test_model_that_a_job_cannot_rebuild_is_rejected(workspace):
    with pytest.raises(sweep.StudyError, match="a job cannot rebuild a from"):
        run_typed(workspace, [f"a: Annotated[{PERCENT}, {FROM_CONTEXT}]"], "{a: 20}")


@pytest.mark.parametrize(
    ("annotation", "value", "is_input"),
    [
        ("pydantic.DirectoryPath", "images", True),
        pytest.param("list[pydantic.DirectoryPath] | None", "[.]", True, marks=pytest.mark.chaos),
        ("dict[int, pydantic.FilePath]", "{0: images/a/x}", True),
        ("Path", "images", False),
    ],
)
def test_trial_id_depends_on_content_of_input_paths(workspace, annotation, value, is_input):
    code = f"""
    class Params(pydantic.BaseModel):
        source: {annotation}

    def typed(trial, params: Params): ...
    """
    stages = f"{{fit: {{run: stages:typed, params: {{source: {value}}}}}}}"
    workspace.write("images/a/x", "1")
    run_stages(workspace, stages, code=code)
    study = load_stages(workspace, stages, code=code)
    assert sweep.plan(study, workspace.out).stages[0].to_run == 0
    workspace.write("images/a/x", "2")
    assert sweep.plan(study, workspace.out).stages[0].to_run == is_input


def test_check_files_rejects_directory_only_if_content_changed(workspace):
    path = workspace.write("images/x", "1")
    files = [(str(path.parent), InputHasher().hash_path(path.parent)[1])]
    os.utime(path, (0, 0))
    check_files(files)
    workspace.write("images/y", "1")
    with pytest.raises(ValueError, match="images has changed since the launch"):
        check_files(files)


SECRET_STAGES = """
    import os

    class Login(pydantic.BaseModel):
        key: pydantic.SecretBytes
        pin: pydantic.Secret[int]

    class Params(pydantic.BaseModel):
        token: Annotated[pydantic.SecretStr, pydantic.BeforeValidator(str.upper)]
        login: Login
        other: pydantic.SecretStr = pydantic.Field(
            default_factory=lambda: pydantic.SecretStr(os.environ["OTHER_SECRET"])
        )

    def log_in(trial, params: Params):
        secrets = params.token, params.login.key, params.login.pin, params.other
        Path("seen").write_text(repr([secret.get_secret_value() for secret in secrets]))

    def fail(trial):
        raise ValueError(f"cannot open {trial.params['url']}")
"""
SECRET_STUDY = """{
    a: {run: stages:log_in, params: {token: fake-token, login: {key: fake-key, pin: 73914628}}},
    b: {run: stages:fail, params: {url: 'host/?t=fake-token'}}}"""


def test_secrets_reach_the_stage_but_not_the_report_or_the_trial_id(workspace, monkeypatch):
    monkeypatch.setenv("OTHER_SECRET", "from-environment")
    study = load_stages(workspace, SECRET_STUDY, "retries=0", code=SECRET_STAGES)
    sweep.run(study, workspace.out, quiet=True)
    sweep.report(workspace.out)
    expected = ["FAKE-TOKEN", b"fake-key", 73914628, "from-environment"]
    assert (workspace.directory / "seen").read_text() == repr(expected)
    files = {p: p.read_bytes() for p in workspace.out.rglob("*") if p.is_file()}
    assert b"cannot open host/?t=**********" in files[workspace.out / "report" / "trials.csv"]
    for path, content in files.items():
        assert b"from-environment" not in content
        assert path.parent.name != "report" or not re.search(b"fake-|73914628", content), path
    rotated = sweep.load_study("study.yaml", ["stages.a.params.token=new-token"])
    assert sweep.plan(rotated, workspace.out).stages[0].to_run == 0
    with pytest.raises(sweep.StudyError, match="token is a secret"):
        check_study(sweep.load_study("study.yaml", ["stages.a.across.token=[first, second]"]))
