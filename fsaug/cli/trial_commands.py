"""The subcommands that inspect or cancel the trials of a run."""

import gc
import shlex
from typing import Annotated

from typer import Option

import sweep
from fsaug.cli import options
from fsaug.cli.completion import Filters

Top = Annotated[
    int | None, Option(metavar="N", help="Only each stage's N best trials, by its select.")
]
Follow = Annotated[
    bool, Option("--follow", "-f", help="Keep printing until the matching trials have ended.")
]


def print_trials(
    directory: options.RunDirectory,
    filters: Filters = None,
    top: Top = None,
    as_json: options.AsJson = False,
) -> None:
    """List trials with their status, parameters and metrics."""
    gc.disable()  # A collection would only scan a large run's objects, which live until the exit.
    print(sweep.format_trials(directory, filters or (), top=top, as_json=as_json))
    gc.freeze()


def print_logs(
    directory: options.RunDirectory, filters: Filters = None, follow: Follow = False
) -> None:
    """Print trials' output and tracebacks. By default, those of failed trials."""
    if follow:
        for line in sweep.follow_logs(directory, filters or ()):
            print(line, flush=True)
    else:
        gc.disable()
        print(sweep.logs(directory, filters))
    gc.freeze()


def cancel_run(directory: options.RunDirectory, filters: Filters = None) -> None:
    """Cancel a run, or only the matching trials. Results and checkpoints are kept."""
    resume_command = f"fsaug resume {shlex.quote(str(directory))}"
    if not filters:
        print(f"Cancelled {sweep.cancel(directory)} jobs.")
        if not sweep.Results(directory).ok:
            print(f"Resume with: {resume_command}")
    elif trial_count := sweep.cancel_trials(directory, filters):
        print(f"Cancelled {trial_count} trials. Continue them with: {resume_command}")
    else:
        print("No running or waiting trial matches, so nothing was cancelled.")
