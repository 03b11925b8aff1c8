"""What an override changes, and which variants it reaches."""

import re
import shlex
from pathlib import Path

import pytest

import sweep
from fsaug.studies import PRESETS, load_study
from sweep.commands.launch_checks import check_study

STUDY = """
    stages:
      fit:
        run: stages:fit
        params: {layers: [64, 64], model: {depth: 2}, model.width: 8, name: a, decay: 0}
        across: {k: [1]}
        select: {metric: loss, mode: min}
        stop: {patience: 3}
        resources: {cpus: 1}
        variants:
          method:
            plain: {params: {alpha: 0}}
            semi: {params: {scale: 1}, space: {alpha: {grid: [1]}}}
"""


@pytest.fixture
def load(workspace):
    workspace.write("stages.py", "def fit(trial): ...")
    workspace.write("study.yaml", STUDY)
    return lambda *overrides: sweep.load_study("study.yaml", overrides)


def list_values(plan, stage, name):
    """Return the values of the parameter `name` in each variant of `stage`."""
    values = {}
    for each in plan.stages[stage].sweeps:
        own = values.setdefault(each.conditions["method"], [])
        for point in each.points:
            own += [] if point.params.get(name) in own else [point.params.get(name)]
    return values


@pytest.mark.parametrize(
    ("override", "name", "plain", "semi"),
    [
        ("fit.alpha=5", "alpha", [5], [5]),
        ("fit.alpha={grid: [2, 3]}", "alpha", [2, 3], [2, 3]),
        ("fit.semi.alpha=5", "alpha", [0], [5]),
        ("fit.scale=2", "scale", [None], [2]),
        ("fit.new=2", "new", [2], [2]),
        ("stages.fit.params.scale=2", "scale", [2], [1]),
        ("fit.k=3", "k", [3], [3]),
        ("fit.k=[3, 4]", "k", [3, 4], [3, 4]),
        ("stages.fit.params.layers.0=32", "layers", [[32, 64]], [[32, 64]]),
        ("fit.layers[-1]=32", "layers", [[64, 32]], [[64, 32]]),
        ("fit.semi.layers.1=32", "layers", [[64, 64]], [[64, 32]]),
        ("fit.plain.layers.0={grid: [1, 2]}", "layers", [[1, 64], [2, 64]], [[64, 64]]),
        ("fit.model={width: 9}", "model", [{"depth": 2, "width": 9}], [{"depth": 2, "width": 9}]),
        ("fit.model=null", "model", [None], [None]),
        ("fit.model={}", "model", [{}], [{}]),
        ("fit.semi.model={grid: [x]}", "model", [{"depth": 2, "width": 8}], ["x"]),
    ],
)
def test_override_gives_each_variant_its_value(load, override, name, plain, semi):
    plan = check_study(load(override)).plan
    assert list_values(plan, "fit", name) == {"plain": plain, "semi": semi}


def test_short_key_reaches_the_other_keys_of_a_stage(load):
    study = load(
        "fit.stop={}", "fit.plain=null", "fit.resources.cpus=2", "seeds=[1, 2]", "seeds.0=3"
    )
    stage = study.stages["fit"]
    assert (stage.stop.patience, list(stage.variants["method"])) == (None, ["semi"])
    assert (stage.resources, study.seeds) == ({"cpus": 2}, [3, 2])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stages.fit.params.alpha=5", "alpha reaches no variant, since plain, semi set their own"),
        ("stages.fit.space.alpha={grid: [5]}", "fit.alpha=VALUE or fit.semi.alpha=VALUE"),
        ("resources.cpus=4", "resources.cpus: it reaches no stage"),
        ("alpha=5", "name the parameter's stage too: fit.alpha"),
        ("fit.method=semi", "method names the variants"),
        ("fit.smi.alpha=5", "did you mean semi?"),
        ("stages.fit.variants.method.smi.params.alpha=5", "did you mean semi?"),
        ("stages.fit.variants.method.smi=null", "no such key to delete"),
        ("stages.fit.variants.method.*.params.alpha=5", "* is not a key"),
        ("fit.layers.2=1", "this is a list of 2, and 2 is not an index"),
        ("fit.name.first=b", "this is 'a', which has no key first"),
        ("fit.decay+=1", "decay+ is not a key"),
        ("fit.decay=", "the value is missing"),
        ("fit.name=-", "is YAML syntax"),
        ("fit.name=a: b", "is YAML syntax"),
    ],
)
def test_override_without_clear_target_is_refused(load, override, message):
    with pytest.raises(sweep.StudyError) as error:
        load(override)
    assert str(error.value).startswith(f"override {override}: ")
    assert message in str(error.value)


def test_plan_notes_list_the_variants_that_an_override_reaches(load, workspace):
    study = load("stages.fit.params.scale=2", "fit.alpha=1", "fit.decy=1")
    assert sweep.plan(study, workspace.out).notes == [
        "override stages.fit.params.scale: scale reaches fit's plain, not semi",
        "override fit.alpha: alpha reaches fit's plain, semi",
        "override fit.decy: decy is a new parameter of fit, beside decay",
        "override fit.decy: decy reaches fit's plain, semi",
    ]


def test_extending_file_whose_value_reaches_no_variant_is_refused(load, workspace):
    path = workspace.write("new.yaml", "extends: study\nstages: {fit: {params: {alpha: 5}}}")
    with pytest.raises(sweep.StudyError, match=r"new.yaml:2: stages.fit: alpha reaches no variant"):
        sweep.load_study(path)


@pytest.mark.parametrize("preset", PRESETS)
def test_documented_paper_parameters_are_planned_on_preset(workspace, preset):
    manual = (Path(__file__).parents[2] / "docs" / "study-file.md").read_text()
    table = manual.partition("The paper's six parameters")[2].split("\n\n")[1]
    examples = shlex.split(" ".join(re.findall("`(.*?)`", table)))
    fixed = {"dfm": ["linear"], "gfm": ["linear"], "gamma": [10], "alpha": [5]}
    swept = {"dfm": ["embed", "all"], "gfm": ["embed", "linear"], "gamma": [1, 10], "alpha": [1, 5]}
    small_data = [
        "split.targets=3",
        "supports.k=5",
        "reference.images=64",
        "seeds=[0]",
        "report=null",
    ]
    for overrides, expected, n_s, min_scale in [
        (examples[0::2], fixed, [5], [0.5]),
        (examples[1::2], swept, [2, 5], [0.5, 0.7]),
    ]:
        plan = check_study(load_study(preset, [*small_data, *overrides], data="digits")).plan
        for name, values in expected.items():
            actual = list_values(plan, "finetune", name)
            assert actual["gan-semi"] == values
            assert actual.get("gan") in (None, [0] if name == "alpha" else values)
        for name, values, unchanged in [
            ("n_s", n_s, {"baseline", "augment", "mixup"}),
            ("min_scale", min_scale, {"baseline"}),
        ]:
            for method, actual in list_values(plan, "head", name).items():
                assert (actual == values) == (method not in unchanged)
