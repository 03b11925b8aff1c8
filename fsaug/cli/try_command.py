"""The subcommand `try`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import sweep
from fsaug.cli import options
from fsaug.cli.completion import Filters
from fsaug.studies import load_study

_OVERRIDE_PREFIX = "stages."


def try_trial(
    source: options.Study,
    filters: Filters = None,
    data: options.Data = None,
    out: options.Out = None,
    pdb: Annotated[bool, Option("--pdb", help="Open the debugger at an exception.")] = False,
    files: Annotated[
        Path | None, Option(metavar="DIR", help="Keep the trial's files in this directory.")
    ] = None,
) -> None:
    """Run one trial in the foreground, in a temporary directory.

    An argument that starts with `stages.` is an override, as in `run`.
    """
    overrides = [text for text in filters or () if text.startswith(_OVERRIDE_PREFIX)]
    filters = [text for text in filters or () if text not in overrides]
    study = load_study(source, overrides, data=data)
    sweep.try_trial(study, filters, out, pdb=pdb, directory=files)
