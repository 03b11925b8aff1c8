"""A wheel and a git URL, each installed into a new environment outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest

from fsaug.augment.study_builder import build_study
from fsaug.more_samples import sample
from tests.data.dataset_writers import write_files
from tests.harness.test_docs import ROOT
from tests.method.studies import TINY
from tests.users.digit_images import make_digit_classes

PACKAGES = ["fsaug", "sweep", "slurm", "analysis"]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def run_command(*command, cwd=None, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    process = subprocess.run(
        command, cwd=cwd, env=inherited | variables, capture_output=True, text=True, timeout=600
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def create_repository(directory):
    """Copy the current work tree to `directory`, and commit it in a new repository there."""
    names = run_command("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).is_file(), names.split("\0")):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, directory / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in [["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Test"]]:
        run_command("git", *command, cwd=directory)
    return directory


@pytest.mark.parametrize("install_method", ["wheel", pytest.param("git", marks=pytest.mark.chaos)])
def test_installed_package_is_complete_and_runs_quickstart(tmp_path, install_method):
    source, venv_directory = create_repository(tmp_path / "source"), tmp_path / "env"
    target = f"git+{source.as_uri()}"
    if install_method == "wheel":
        run_command(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, source)
        (target,) = tmp_path.glob("fsaug-*.whl")
    venv.create(venv_directory, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(venv_directory)}))
    # Adds the dependencies but not the editable fsaug: nested .pth files are not processed.
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    run_command(*PIP, "--python", venv_directory / "bin/python", "install", "-I", *OFFLINE, target)

    for package in PACKAGES:
        assert (site / package / "py.typed").exists()
        for path in (source / package).rglob("*"):
            assert (site / path.relative_to(source)).exists()
    assert "MIT License" in next(site.glob("fsaug-*.dist-info/licenses/LICENSE")).read_text()
    shutil.rmtree(source)
    module_path = run_command(
        venv_directory / "bin/python", "-c", "import sweep; print(sweep.__file__)", cwd=tmp_path
    )
    assert module_path.startswith(str(site))

    fsaug = venv_directory / "bin/fsaug"
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert run_command(fsaug, "--version") == f"fsaug {version}\n"
    assert f"## {version}\n" in (ROOT / "CHANGELOG.md").read_text()
    assert "gan-semi" in run_command(fsaug, "run", "quickstart", *TINY, cwd=tmp_path)
    assert "Test accuracy" in (tmp_path / "runs/quickstart/report/report.html").read_text()

    # `sample` and `--pretrained` need a finished run of a preset, so they are tested here.
    result = sample(
        tmp_path / "runs/quickstart", tmp_path / "more", 2, where={"method": "gan-semi"}
    )
    assert result.where == {"seed": 0, "k": 5, "method": "gan-semi"}
    assert len(list(tmp_path.glob("more/images/*/*.png"))) == 6
    photos = write_files(tmp_path / "photos", make_digit_classes(a=3, b=3, c=3, d=3))
    _, description = build_study(photos, pretrained=tmp_path / "runs/quickstart")
    assert "Plentiful classes: none" in description


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [("au", "augment"), ("run qu", "quickstart quiz.yaml"), ("augment x --unl", "--unlabelled")],
)
def test_bash_completes_commands_studies_and_options(tmp_path, command_line, expected):
    (tmp_path / "quiz.yaml").touch()
    script = f"""
        eval "$(fsaug --show-completion)"
        COMP_WORDS=(fsaug {command_line}) COMP_CWORD={len(command_line.split())}
        _fsaug_completion fsaug
        echo "${{COMPREPLY[@]}}"
    """
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    assert run_command("bash", "-c", script, cwd=tmp_path, PATH=path).strip() == expected
