"""Time each command and its Python equivalent on a finished run."""

import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import sweep
from fsaug.data.summary import describe_source
from fsaug.more_samples import sample
from fsaug.studies import load_study

PER_CLASS = 100


def _measure_seconds(call: Callable[..., object], *arguments: object) -> float:
    start_time = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start_time


def _run_command(*arguments: object) -> None:
    command = [sys.executable, "-m", "fsaug", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def time_commands(
    preset: str, overrides: Sequence[str], source: Path, run: Path
) -> dict[str, float]:
    """Return the seconds of each command. Python calls run in this process, after its imports."""
    launch_arguments = [preset, *overrides, "--data", source, "--out", run]
    sheet, samples = run.with_name("sheet.png"), run.with_name("drawn")

    def load_preset() -> sweep.Study:
        return load_study(preset, overrides, data=source)

    entries: dict[str, tuple[list[object], Callable[[], object] | None]] = {
        "--help": ([], None),
        "init": ([preset], lambda: load_study(preset).as_yaml()),
        "data": ([source, "--sheet", sheet], lambda: describe_source(str(source), sheet)),
        "plan": (launch_arguments, lambda: sweep.plan(load_preset(), run)),
        "run": (launch_arguments, lambda: sweep.run(load_preset(), run, quiet=True)),
        "resume": ([run], lambda: sweep.resume(run, quiet=True)),
        "status": ([run], lambda: sweep.status(run)),
        "logs": ([run, "finetune"], lambda: sweep.logs(run, "finetune")),
        "report": ([run], lambda: sweep.report(run)),
        "curves": ([run], lambda: sweep.export_curves(run)),
        "sample": (
            [run, "--out", samples / "command", "--per-class", PER_CLASS],
            lambda: sample(run, samples / "python", PER_CLASS),
        ),
        "cancel": ([run], lambda: sweep.cancel(run)),
        "clean": ([run, "--dry-run"], lambda: sweep.clean(run, dry_run=True)),
    }
    seconds = {}
    for name, (arguments, call) in entries.items():
        seconds[f"fsaug {name}"] = _measure_seconds(_run_command, name, *arguments)
        if call is not None:
            seconds[f"{name} in Python"] = _measure_seconds(call)
    return seconds
