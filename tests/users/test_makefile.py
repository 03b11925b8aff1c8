"""`make setup` selects the interpreter that `.python-version` names."""

import shutil
import subprocess
import sys
import tomllib

import pytest
from packaging.specifiers import SpecifierSet

from tests.harness.test_docs import ROOT

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


def run_make(directory, python_version, *arguments):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, directory)
    (directory / ".python-version").write_text(f"{python_version}\n")
    return subprocess.run(["make", *arguments], cwd=directory, capture_output=True, text=True)


def test_project_requires_the_version_that_make_selects():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert (ROOT / ".python-version").read_text().strip() in SpecifierSet(
        project["requires-python"]
    )


def test_setup_uses_the_versioned_interpreter(tmp_path):
    process = run_make(tmp_path, PYTHON_VERSION, "--dry-run", "demo")
    assert f"python{PYTHON_VERSION} -m venv" in process.stdout, process.stderr


@pytest.mark.parametrize("arguments", [[], [f"PYTHON={sys.executable}"]], ids=["missing", "other"])
def test_setup_without_the_interpreter_names_install_commands(tmp_path, arguments):
    process = run_make(tmp_path, "3.99", "demo", *arguments)
    assert process.returncode != 0
    assert "uv python install 3.99" in process.stderr
    assert not (tmp_path / ".venv").exists()
