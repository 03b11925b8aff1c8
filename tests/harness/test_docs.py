"""The examples in the docs, run unchanged."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import yaml

import sweep

ROOT = Path(__file__).parents[2]


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_study_example_runs(workspace):
    workspace.write("example.yaml", read_code_blocks("study-file.md", "yaml")[0])
    for code in read_code_blocks("study-file.md", "python"):
        if name := re.match(r"# (\S+\.py)", code):
            workspace.write(name[1], code)
    for line in read_code_blocks("study-file.md", "sh")[0].splitlines():
        assert workspace.call(*shlex.split(line, comments=True)[1:])
    assert list(sweep.Results("runs/example").summary.n) == [4] * 4
    subprocess.run([sys.executable, "launch.py"], check=True)
    assert sweep.Results("runs/python").ok


def test_site_example_matches_defaults(workspace):
    site = sweep.load_site(workspace.write("site.yaml", read_code_blocks("clusters.md", "yaml")[0]))
    numbers = {"max_jobs": True, "max_array_size": True, "poll": True, "file_delay": True}
    numbers["controller"] = {"time", "memory"}
    assert site.model_dump(include=numbers) == sweep.Site().model_dump(include=numbers)


def test_init_output_plans_like_its_preset(workspace):
    workspace.write("mine.yaml", workspace.call("init", "quickstart"))
    assert workspace.call("plan", "mine.yaml") == workspace.call("plan", "quickstart")


def test_doc_link_targets_exist():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_search_example_stops_some_trials(workspace):
    workspace.write("mymodule.py", read_code_blocks("study-file.md", "python")[0])
    stages = yaml.safe_load(read_code_blocks("search.md", "yaml")[0])
    workspace.write_study({"fit": stages["fit"] | {"params": {"steps": 200, "k": 5}}})
    workspace.run()
    assert set(sweep.Results(workspace.out).trials.status) == {"done", "stopped"}


def test_tuning_example_plans_one_choice_for_each_condition(workspace):
    workspace.write("mymodule.py", read_code_blocks("study-file.md", "python")[0])
    path = workspace.write("study.yaml", read_code_blocks("protocols.md", "yaml")[0])
    assert [stage.trials for stage in sweep.plan(sweep.load_study(path)).stages] == [8, 6]
