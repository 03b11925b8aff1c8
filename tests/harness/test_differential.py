"""For generated projects and edits, a sweep's results equal those of each trial run alone."""

import json
import random
import re
import subprocess
import sys

import pytest

import sweep

PREAMBLE = """
import functools, importlib, json, logging, multiprocessing, os, pathlib, random, runpy
import subprocess, sys

CALLS = []

def count_calls():
    CALLS.append(None)
    os.environ["COUNT"] = os.environ.get("COUNT", "") + "x"
    logging.root.addHandler(logging.NullHandler())
    return len(CALLS) + len(os.environ["COUNT"]) + len(logging.root.handlers)

def call_python(*arguments):
    return int(subprocess.check_output([sys.executable, *arguments]))

def call_in_worker(method, function):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.apply(function)
"""
MODULE = "# comment 0\ndef get():\n    return {0}\ndef unused():\n    return -1\n"
SCRIPT = MODULE + "if __name__ == '__main__':\n    print(get())\n"
ACCESSES = [
    ("stages.py", "def NAME():\n    return {0}\n", "NAME()"),
    ("stages.py", "def NAME():\n    return {0}\n", "call_in_worker('fork', NAME)"),
    ("stages.py", "def NAME():\n    return {0}\n", "call_in_worker('spawn', NAME)"),
    ("stages.py", "@functools.cache\ndef NAME():\n    return {0}\n", "NAME()"),
    ("stages.py", "class NAME:\n    def get(self):\n        return {0}\n", "NAME().get()"),
    ("stages.py", "def NAME():\n    yield {0}\n", "sum(NAME())"),
    ("NAME.py", MODULE, "__import__('NAME').get()"),
    ("space/NAME.py", MODULE, "importlib.import_module('space.' + 'NAME').get()"),
    ("NAME.py", MODULE, "runpy.run_path('NAME.py')['get']()"),
    ("NAME.py", SCRIPT, "call_python('NAME.py')"),
    ("space/NAME.py", SCRIPT, "call_python('-m', 'space.NAME')"),
    ("NAME.py", MODULE, "call_python('-c', 'import NAME; print(NAME.get())')"),
    ("NAME.json", "{0}", "json.load(open('NAME.json'))"),
    ("conf/NAME.txt", "{0}", "int((pathlib.Path(__file__).parent / 'conf/NAME.txt').read_text())"),
    (".hidden/NAME", "{0}", "int(os.read(os.open('.hidden/NAME', os.O_RDONLY), 9))"),
    ("NAME.sh", "echo {0}", "int(subprocess.check_output(['sh', 'NAME.sh']))"),
]
"""A file, its text with a value, and the expression by which a stage gets that value."""
ALONE = """
import json, random, sys, types, stages
if __name__ == "__main__":
    random.seed(seed := int(sys.argv[2]))
    print(json.dumps(getattr(stages, sys.argv[1])(types.SimpleNamespace(seed=seed))))
"""
SEEDS = [0, 1]


class Project:
    """Stages that each return some values, which are stored in different ways."""

    def __init__(self, workspace, rng, stage_count):
        self.workspace, self.comment_number = workspace, 0
        accesses = rng.sample(ACCESSES, 2 * stage_count)
        self.accesses = {f"value_{index}": access for index, access in enumerate(accesses)}
        self.values = {name: rng.randrange(100) for name in self.accesses}
        self.uses = {f"stage_{i}": rng.sample(list(self.values), 2) for i in range(stage_count)}

    def write(self):
        files = {"stages.py": PREAMBLE}
        for name, (path, text, _) in self.accesses.items():
            path, text = path.replace("NAME", name), text.replace("NAME", name)
            text = text.format(self.values[name])
            files[path] = files.get(path, "") + text.replace("t 0", f"t {self.comment_number}")
        for stage, names in self.uses.items():
            terms = [f"'{n}': {self.accesses[n][2].replace('NAME', n)}" for n in names]
            terms += ["'state': count_calls()", "'draw': random.random()"]
            files["stages.py"] += f"def {stage}(trial):\n    return {{{', '.join(terms)}}}\n"
        for path, text in files.items():
            self.workspace.write(path, text)

    def may_depend(self, stage, name):
        """Return whether an edit of the value `name` is allowed to outdate `stage`."""
        is_opaque = any(self.accesses[used][0] == "NAME.sh" for used in self.uses[stage])
        return name in self.uses[stage] or is_opaque or "yield" in self.accesses[name][1]

    def run_alone(self, stage, seed):
        command = [sys.executable, "-B", "-c", ALONE, stage, str(seed)]
        return json.loads(subprocess.check_output(command))


def check_project(workspace, seed, stage_count, edit_count):
    rng = random.Random(seed)
    project = Project(workspace, rng, stage_count)
    study = sweep.Study(stages={s: {"run": f"stages:{s}"} for s in project.uses}, seeds=SEEDS)
    edited = None
    for _ in range(edit_count + 1):
        project.write()
        redo = re.findall(r"--redo (\w+)", " ".join(sweep.plan(study, "out").notes))
        assert all(project.may_depend(stage, edited) for stage in redo), (edited, redo)
        results = sweep.run(study, "out", redo=redo, quiet=True)
        assert results.ok, sweep.logs("out")
        for stage in project.uses:
            for trial_seed in SEEDS:
                expected = project.run_alone(stage, trial_seed)
                assert results.selected(stage, trial_seed).metrics == expected, edited
        project.values[edited := rng.choice(list(project.values))] += 100
        project.comment_number += 1


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr("sweep.controller.control_loop.write_report", lambda *_, **__: "")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


def test_sweep_equals_trials_run_alone(workspace):
    check_project(workspace, seed=0, stage_count=3, edit_count=2)


@pytest.mark.chaos
@pytest.mark.parametrize("seed", range(1, 9))
def test_sweep_equals_trials_run_alone_over_many_edits(workspace, seed):
    check_project(workspace, seed, stage_count=5, edit_count=5)
