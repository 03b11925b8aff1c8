"""The tutorial, followed from the text of its page."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def mask_durations(text):
    return re.sub(r"[\d.]+ s$", "DURATION", text, flags=re.MULTILINE)


def test_tutorial_commands_print_what_the_page_shows(tmp_path):
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    files = {"train.py": dict(blocks)["python"], "study.yaml": dict(blocks)["yaml"]}
    assert len(files["study.yaml"].splitlines()) <= 10
    for name, text in files.items():
        assert text == (ROOT / "examples/tutorial" / name).read_text()
        (tmp_path / name).write_text(text)
    commands, outputs = ([text for kind, text in blocks if kind == k] for k in ("sh", "text"))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for command, expected in zip(commands, outputs, strict=True):
        output = subprocess.check_output(
            f"exec 2>&1; {command}", shell=True, cwd=tmp_path, env=os.environ | {"PATH": path}
        ).decode()
        parts = map(re.escape, mask_durations(expected).split("...\n"))
        assert re.fullmatch(".*".join(parts), mask_durations(output), re.DOTALL), output
    assert (tmp_path / "runs/spirals/report/report.html").is_file()
