"""The arguments that a command receives, and the commands that planning refuses."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given, settings
from hypothesis import strategies as st

import sweep
from sweep.planning.command_template import CommandTemplate, split_command
from sweep.planning.planner import build_plan

HOSTILE_TEXT = "a b; touch created $(touch created) `touch created` 'x' \"y\" * $HOME \\ {seed}\nz"


def expand(command, params, **properties):
    return CommandTemplate(split_command(command), params, properties).expand()


def test_args_follow_argparse():
    params = {
        "lr": 1e-5,
        "amp": True,
        "ema": False,
        "init": None,
        "sizes": [8, -1],
        "a": {"b": "x"},
    }
    assert expand("train {args}", params).arguments == [
        *("train", "--lr=1e-05", "--amp", "--sizes", "8", "-1", "--a.b=x")
    ]
    arguments = expand("train {a.b}.yaml -s {sizes} {other_args} --a={a}", params).arguments
    assert arguments == ["train", "x.yaml", "-s", "8", "-1", "--lr=1e-05", "--amp", '--a={"b":"x"}']


def test_other_braces_stay_text():
    command = """train {{lr}} '{"lr": {lr}}' '${lr}' {} --seed={seed}"""
    expected = ["train", "{lr}", '{"lr": 2}', "${lr}", "{}", "--seed=3"]
    assert expand(command, {"lr": 2}, seed=3).arguments == expected


def test_gathered_inputs_give_one_argument_each():
    properties = {"inputs.fit": [Path("/a b"), Path("/c")]}
    arguments = expand("average {inputs.fit} {inputs.fit}/w.pt", {}, **properties).arguments
    assert arguments == ["average", "/a b", "/c", "/a b/w.pt", "/c/w.pt"]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("PRINT {text} --x={text} {args}", ["@", "--x=@", "--text=@"]),
        ("PRINT {text} --x={text} {args} | cat", ["@", "--x=@", "--text=@"]),
        ("""true && PRINT "a {text}" 'b {text}' "it's {text}\"""", ["a @", "b @", "it's @"]),
        ("""PRINT "$(printf %s {text})" \\\n  \\"{text}""", ["@", '"@']),
        (["sh", "-ec", "PRINT {text} '{text}'"], ["@", "@"]),
        (["bash", "-o", "pipefail", "-c", 'PRINT "$1" {text}', "name", "{text}"], ["@", "@"]),
    ],
)
def test_value_is_one_argument_in_any_shell_context(command, expected, tmp_path):
    program = "printf '%s\\0'"
    if isinstance(command, str):
        command = command.replace("PRINT", program)
    else:
        command = [word.replace("PRINT", program) for word in command]
    arguments, variables = expand(command, {"text": HOSTILE_TEXT})
    output = subprocess.check_output(arguments, env=os.environ | variables, cwd=tmp_path, text=True)
    assert output.split("\0")[:-1] == [word.replace("@", HOSTILE_TEXT) for word in expected]
    assert not list(tmp_path.iterdir())


SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    st.text("ab1 ,.=:'\"\\[]{}()*-_/é#", max_size=8),
    st.sampled_from(["true", "Null", "1e3", "007", "1_000", "inf", "range(3)"]),
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(SCALARS | st.lists(SCALARS | st.dictionaries(st.just("k"), SCALARS), max_size=3))
def test_hydra_reads_each_override_as_stated(value):
    arguments = expand("train {overrides} +y={a.b}", {"a": {"b": value}}).arguments[1:]
    overrides = OverridesParser.create().parse_overrides(arguments)
    assert [item.key_or_group for item in overrides] == ["a.b", "y"]
    assert [json.dumps(item.value()) for item in overrides] == [json.dumps(value)] * 2


def test_hydra_path_is_quoted():
    arguments = expand("train hydra.run.dir={dir}/logs", {}, dir=Path("/a, b=c")).arguments
    assert OverridesParser.create().parse_override(arguments[1]).value() == "/a, b=c/logs"


PATTERN = {"pattern": r"val (?P<val>\S+)"}
SELECT = {"metric": "val", "mode": "min"}


def plan_stage(workspace, stage):
    workspace.write("train.py", "")
    study = sweep.load_study(workspace.write_study({"fit": stage}))
    return build_plan(study, workspace.out, None).plan.stages["fit"]


@pytest.mark.parametrize(
    ("stage", "expected_message"),
    [
        ({}, "give either run: module:function, or command"),
        ({"command": "true", "run": "a:b"}, "give either run"),
        ({"run": "a:b", "metrics": PATTERN}, "metrics and grace are for a command"),
        ({"command": " "}, "give a program"),
        ({"command": "python train.py 'a"}, "no closing quotation"),
        ({"command": "python train.py\nlr=1"}, "several lines"),
        ({"command": "pyhton train.py"}, "there is no program pyhton"),
        ({"command": "train.py"}, "put its interpreter before it"),
        ({"command": "./train.py"}, "not executable"),
        ({"command": "python -u trian.py"}, "there is no file trian.py .* did you mean train.py"),
        ({"command": "A=1 python trian.py | cat"}, "there is no file trian.py"),
        ({"command": "python train.py {sed}"}, "unknown placeholder {sed}.* did you mean seed"),
        ({"command": "python train.py {data}"}, "needs the study's data"),
        ({"command": "python train.py {inputs.a}"}, "under needs"),
        ({"command": "python train.py -a={args}"}, "must stand alone"),
        ({"command": "python train.py {seed}", "params": {"seed": 1}}, "rename the parameter"),
        ({"command": "python train.py", "params": {"lr": 1}}, r"params\.lr: .* does not pass it"),
        ({"command": "true && sh -c 'echo {seed}'"}, "shell text for a second shell"),
        (
            {"command": "python -m torch.distributed.run train.py", "resources": {"ranks": 2}},
            "each",
        ),
        ({"command": "true", "select": SELECT}, "select needs metrics"),
        ({"command": "true", "metrics": {}}, "either pattern or file"),
        ({"command": "true", "metrics": {"pattern": "val (.*)"}}, "name each metric"),
        ({"command": "true", "metrics": {"pattern": "(?P<a"}}, "not a regular expression"),
        ({"command": "true", "metrics": PATTERN | {"step": "t"}}, "no such group"),
        ({"command": "true", "metrics": PATTERN, "select": SELECT | {"metric": "x"}}, "no group x"),
        ({"command": "true {dir}", "metrics": {"file": "../a.csv"}}, "inside {dir}"),
        ({"command": "true", "metrics": {"file": "a.csv"}}, "must write a.csv in {dir}"),
    ],
)
def test_invalid_command_is_refused_with_its_location(workspace, stage, expected_message):
    with pytest.raises(
        sweep.StudyError, match=rf"study\.yaml:\d+.*stages\.fit.*{expected_message}"
    ):
        plan_stage(workspace, stage)


@pytest.mark.parametrize("command", ["python package/train.py", "python -u -m package.train"])
def test_command_runs_beside_its_script(workspace, command):
    path = workspace.write("studies/a.yaml", f"stages: {{fit: {{command: {command}}}}}")
    for directory in (workspace.directory, path.parent):
        workspace.write(directory / "package/train.py", "")
        plan = build_plan(sweep.load_study(path), workspace.out, None).plan
        assert plan.stages["fit"].command.directory == str(directory)


def test_signature_depends_on_words_and_metrics_only(workspace):
    def get_signature(command, **settings):
        return plan_stage(workspace, {"command": command} | settings).signature

    expected = get_signature("python train.py -n 3")
    assert get_signature("python  'train.py' \\\n -n 3\n", grace="5s") == expected
    assert get_signature(["python", "train.py", "-n", 3]) == expected
    assert get_signature("python train.py -n 4") != expected
    assert get_signature("python train.py -n 3", metrics=PATTERN) != expected
    assert get_signature(f"{shlex.quote(sys.executable)} train.py -n 3") != expected
