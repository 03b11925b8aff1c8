"""The loading, validation and expansion of a study, before any job is submitted."""

import codecs
import textwrap

import pytest

import sweep
from slurm.resources import Resources
from sweep.commands.launch_checks import check_study
from sweep.state.history import History
from sweep.state.trial_graph import TrialGraph
from sweep.store.run_directory import RunDirectory

STAGES = """
    import pydantic

    class Optimiser(pydantic.BaseModel):
        lr: float = 0.1

    class Params(pydantic.BaseModel):
        optimiser: Optimiser = Optimiser()
        k: int = 1
        weights: pydantic.FilePath | None = None

    def plain(trial):
        return {"loss": 0}

    def typed(trial, params: Params):
        return {"loss": 0}
"""

STUDY = """\
seeds: [0, 1]
stages:
  fit:
    run: stages:plain
    params: {steps: 200}
    across: {k: [5, 10]}
    space:
      lr: {grid: [1e-4, 0.01]}
    select: {metric: loss, mode: min}
    resources: {time: 4:00:00}
  score:
    run: stages:typed
    needs: [fit]
"""


@pytest.fixture
def expand(workspace):
    workspace.write("stages.py", STAGES)

    def expand(*overrides, text=STUDY):
        content = text if isinstance(text, bytes) else textwrap.dedent(text).encode()
        (workspace.directory / "study.yaml").write_bytes(content)
        return check_study(sweep.load_study("study.yaml", overrides)).plan

    return expand


def get_trial_ids(plan):
    return set(TrialGraph(plan, History(RunDirectory("nowhere"))).nodes)


def test_sweeps_inherit_upstream_conditions(expand):
    fit, score = expand().stages.values()
    assert [point.params for point in fit.sweeps[1].points] == [
        {"k": 10, "steps": 200, "lr": 1e-4},
        {"k": 10, "steps": 200, "lr": 0.01},
    ]
    assert fit.resources.time == 4 * 3600
    assert score.sweeps[1].parents == {"fit": 1}
    assert score.sweeps[1].points[0].params == {"optimiser": {"lr": 0.1}, "k": 10, "weights": None}


@pytest.mark.parametrize(
    "override",
    [
        "stages.fit.space.lr={grid: [0.01, 0.0001]}",
        "stages.fit.resources={cpus: 4, time: 1m}",
        "stages.fit.select.mode=max",
        "name=other",
    ],
)
def test_trial_id_ignores_irrelevant_override(expand, override):
    assert get_trial_ids(expand(override)) == get_trial_ids(expand())


@pytest.mark.parametrize(
    "override",
    [
        "stages.fit.params.steps=200.0",
        "stages.fit.stop={patience: 2}",
        "seeds=[2]",
        "data=stages.py",
    ],
)
def test_trial_id_changes_with_override(expand, override):
    assert not get_trial_ids(expand(override)) & get_trial_ids(expand())


def test_trial_id_depends_on_file_content_not_path(expand, workspace):
    def get_ids_for(directory):
        typed = f"stages.fit={{run: stages:typed, params: {{weights: {directory}/w}}}}"
        text = "stages: {fit: {}}"
        return get_trial_ids(expand(f"data={directory}/data", typed, text=text))

    for directory in "abcd":
        workspace.write(f"{directory}/data/x", "other" if directory == "c" else "same")
        workspace.write(f"{directory}/w", "other" if directory == "d" else "same")
    assert get_ids_for("a") == get_ids_for("b")
    assert get_ids_for("c") != get_ids_for("a") != get_ids_for("d")


def test_trial_id_changes_with_default_but_not_with_explicit_default(expand, workspace):
    text = "stages: {fit: {run: stages:typed}}"
    before = get_trial_ids(expand(text=text))
    assert get_trial_ids(expand("stages.fit.params.optimiser.lr=1e-1", text=text)) == before
    workspace.write("stages.py", STAGES.replace("0.1", "0.25"))
    assert get_trial_ids(expand(text=text)) != before


def test_larger_space_keeps_earlier_random_points(expand):
    random = ["stages.fit.space.wd={loguniform: [1e-5, 1]}", "stages.fit.samples=3"]
    narrow = expand(*random)
    wide = expand(*random, "stages.fit.samples=4", "stages.fit.space.lr={grid: [1, 1e-4, 0.01]}")
    assert get_trial_ids(narrow) < get_trial_ids(wide)
    assert len({point.params["wd"] for point in wide.stages["fit"].sweeps[0].points}) == 12


def test_extends_merges_and_a_swept_parameter_can_be_fixed(expand, workspace):
    workspace.write("base/base.yaml", STUDY)
    text = """
        extends: base/base.yaml
        stages:
          fit: {params: {lr: 0.5, clip: null}, across: {k: [1]}}
          score: null
    """
    (fit,) = expand(text=text).stages.values()
    assert [p.params for p in fit.sweeps[0].points] == [
        {"k": 1, "steps": 200, "lr": 0.5, "clip": None}
    ]


def test_variants_are_joined_to_their_inputs_by_name(expand):
    text = """
        stages:
          tune:
            run: stages:plain
            across: {k: [1, 2]}
            variants: {method: {a: {params: {alpha: 0}}, b: {params: {alpha: 5}}}}
          head:
            run: stages:plain
            across: {k: [1, 2]}
            variants:
              method:
                none:
                b: {needs: tune}
    """
    tune, head = expand(text=text).stages.values()
    joined = [
        (
            *s.conditions.items(),
            *(tune.sweeps[i].points[0].params["alpha"] for i in s.parents.values()),
        )
        for s in head.sweeps
    ]
    assert joined == [
        (("k", 1), ("method", "none")),
        (("k", 2), ("method", "none")),
        (("k", 1), ("method", "b"), 5),
        (("k", 2), ("method", "b"), 5),
    ]


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + STUDY.replace("\n", "\r\n").encode(),
        STUDY.encode("utf-16"),
        STUDY.replace("\n", "  \n\n").encode(),
        STUDY.replace("\n", "\t\n").encode(),
        STUDY.replace("1e-4", "1E-04").replace("[5, 10]", "[+5, 10, ]").encode(),
        STUDY.replace(": [", ":\N{NO-BREAK SPACE}[").encode(),
    ],
    ids=["windows", "utf-16", "spaces", "tabs", "numbers", "pasted"],
)
def test_trial_id_ignores_file_encoding_and_whitespace(expand, content):
    assert get_trial_ids(expand(text=content)) == get_trial_ids(expand())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("select:", "selct:", "study.yaml:9: stages.fit.selct: unknown key; did you mean select?"),
        (
            "time:",
            "tme:",
            "study.yaml:10: stages.fit.resources.tme: unknown key; did you mean time?",
        ),
        ("4:00:00", "4:00", "study.yaml:10: stages.fit.resources.time: 4:00 could be hours or"),
        (
            "grid:",
            "gird:",
            "study.yaml:8: stages.fit.space.lr.gird: unknown key; did you mean grid?",
        ),
        ("grid: [1e-4,", "loguniform: [0,", "study.yaml:8: stages.fit.space.lr: loguniform takes"),
        ("[fit]", "[fitt]", "study.yaml:13: stages.score.needs: there is no stage fitt; did you"),
        ("    params:", "    needs: [score]\n    params:", "in a cycle: fit -> score -> fit"),
        (
            "seeds: [0, 1]",
            "data: no/such",
            "study.yaml:1: data: there is no file or directory no/such",
        ),
        ("seeds: [0, 1]", "seeds: [0]\nseeds: [1]", "study.yaml:2: seeds is set twice"),
        ("seeds: [0, 1]", "seeds: [0, 0]", "study.yaml:1: seeds: a value is listed twice"),
        ("seeds: [0, 1]", "extends: study.yaml", "extends forms a cycle"),
        (
            "seeds: [0, 1]",
            "report: {dof: 0}",
            "study.yaml:1: report.dof: unknown key; did you mean",
        ),
        ("seeds: [0, 1]", "report: {stage: x}", "study.yaml:1: report.stage: there is no stage"),
        ("seeds: [0, 1]", "seeds: !!python/object/apply:os.getpid []", "are not read"),
        ("steps: 200", "steps:200", "study.yaml:5: put a space after the colon: steps: 200"),
        ("steps: 200", "lr: 1", "study.yaml:8: stages.fit.space.lr: it is under params as well"),
        (
            "stages:plain",
            "stages:plane",
            "study.yaml:4: stages.fit.run: cannot import stages:plane",
        ),
        (
            "    select: {metric: loss, mode: min}\n",
            "",
            "study.yaml:7: stages.fit.space: several points need select",
        ),
        ("[5, 10]", "[5, x]", "stages.score.params.k: input should be a valid integer"),
        (
            "[fit]",
            "[fit]\n    params: {optimiser: {rl: 1}}",
            "study.yaml:14: stages.score.params.optimiser.rl: unknown",
        ),
        ("  fit:", "\tfit:", "study.yaml:3: not valid YAML"),
        ("  score:", "  ../score:", "a stage's name is also a directory name"),
    ],
)
def test_invalid_study_error_names_file_line_and_key(expand, old, new, message):
    assert old in STUDY
    with pytest.raises(sweep.StudyError) as error:
        expand(text=STUDY.replace(old, new))
    assert message in str(error.value)
    assert "\n" not in str(error.value)


def test_invalid_override_exits_2_and_writes_nothing(expand, workspace):
    expand()
    output = workspace.run("stages.fit.parms.steps=1", status=2)
    assert output == (
        "error: override stages.fit.parms.steps=1: stages.fit.parms: "
        "unknown key; did you mean params?\n"
    )
    assert not workspace.out.exists()


def test_oversized_input_is_rejected_before_expansion(expand):
    grid = f"{{grid: {list(range(100))}}}"
    with pytest.raises(sweep.StudyError, match=r"at least 4,000,000,000,000 trials.*250,000"):
        expand(*(f"stages.fit.space.{name}={grid}" for name in "abcdef"))
    nested_aliases = "a0: &a0 [1]\n" + "".join(
        f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(25)
    )
    for text, limit in [
        (nested_aliases, "aliases"),
        ("a: " + "[" * 99_999, "deep"),
        ("#" * 2**21, "MiB"),
    ]:
        with pytest.raises(sweep.StudyError, match=limit):
            expand(text=text)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("4:00:00", 14400), ("1-12", 129600), ("2-00:30:00", 174600), ("1h 30min", 5400), (90, 5400)],
)
def test_duration_is_parsed_and_round_trips(text, seconds):
    resources = Resources(time=text)
    assert resources.time == seconds
    assert Resources(**resources.model_dump()) == resources


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("partiton: a", "site.yaml:1: partiton: unknown key; did you mean partition?"),
        ('account: "a\\ntouch x"', "site.yaml:1: account: must be one line"),
        ("flags: {job-name: a}", "--job-name cannot be set"),
    ],
)
def test_invalid_site_error_names_the_key(workspace, text, message):
    with pytest.raises(sweep.StudyError) as error:
        sweep.load_site(workspace.write("site.yaml", text))
    assert message in str(error.value)


def test_override_keeps_sibling_keys(expand):
    text = """
        stages:
          fit:
            run: stages:plain
            params: {model: {width: 8, depth: 2}}
            space: {lr: {grid: [1, 2]}, optimiser.beta: {choice: [0.9]}}
            select: {metric: loss, mode: min}
            variants: {init: {uniform: {}, normal: {}}}
    """
    overrides = [
        "stages.fit.space.model.width={grid: [16]}",
        "stages.fit={params: {lr: 3}, space: {lr: null}}",
        "stages.fit.params.optimiser.beta=0",
        "stages.fit.variants.init.uniform.params.a=2",
    ]
    common = {"model": {"width": 16, "depth": 2}, "lr": 3, "optimiser": {"beta": 0}}
    assert [
        p.params for s in expand(*overrides, text=text).stages["fit"].sweeps for p in s.points
    ] == [
        common | {"init": "uniform", "a": 2},
        common | {"init": "normal"},
    ]


@pytest.mark.parametrize("needs", ["[gen, head]", "[head, gen]"])
@pytest.mark.parametrize("variants", ["none: {}, gan: {needs: gen}", "gan: {needs: gen}, none: {}"])
def test_variants_with_different_conditions_are_each_joined_by_their_own(expand, needs, variants):
    text = f"""
        stages:
          gen: {{run: stages:plain, across: {{sigma: [1, 2]}}}}
          head: {{run: stages:plain, variants: {{method: {{{variants}}}}}}}
          score: {{run: stages:plain, needs: {needs}}}
    """
    _, head, score = expand(text=text).stages.values()
    actual = [
        (
            s.conditions["method"],
            s.conditions["sigma"],
            head.sweeps[s.parents["head"]].conditions.get("sigma"),
        )
        for s in score.sweeps
    ]
    assert sorted(actual) == [("gan", 1, 1), ("gan", 2, 2), ("none", 1, None), ("none", 2, None)]


@pytest.mark.parametrize("name", ["scheduler", "search", "params", "space", "across"])
def test_override_merges_stage_condition_and_variant_named_like_a_key(expand, name):
    text = f"""
        stages:
          {name}:
            run: stages:plain
            params: {{lr: 1}}
            variants: {{{name}: {{{name}: {{params: {{a: 1, b: 2}}}}, other: {{}}, third: {{}}}}}}
    """
    key = f"stages.{name}.variants.{name}"
    plan = expand(f"{key}.{name}.params.a=null", f"{key}.third=null", text=text)
    assert [s.points[0].params for s in plan.stages[name].sweeps] == [
        {name: name, "lr": 1, "a": None, "b": 2},
        {name: "other", "lr": 1},
    ]
