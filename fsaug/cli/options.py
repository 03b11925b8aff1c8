"""The arguments and options of the study commands, and their shell completion."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from fsaug.cli.completion import complete_filter
from fsaug.studies import PRESETS


def _complete_preset(incomplete: str) -> list[str]:
    return [name for name in PRESETS if name.startswith(incomplete)]


def _complete_study(incomplete: str) -> list[str]:
    """Suggest presets and YAML files: the shell completes paths only if nothing is suggested."""
    names = [path.name for path in sorted(Path().iterdir()) if path.suffix in (".yaml", ".yml")]
    return [name for name in [*PRESETS, *names] if name.startswith(incomplete)]


Study = Annotated[
    str,
    Argument(
        metavar="STUDY|DIR",
        help="A YAML file, a preset, or a run directory.",
        autocompletion=_complete_study,
    ),
]
Preset = Annotated[str, Argument(help="A preset's name.", autocompletion=_complete_preset)]
Overrides = Annotated[
    list[str] | None,
    Argument(metavar="[KEY=VALUE]...", help="Overrides by dotted path, like seeds=[0,1]."),
]
RunDirectory = Annotated[Path, Argument(metavar="DIR", help="A run directory.")]
ReportArguments = Annotated[
    list[str],
    Argument(
        metavar="DIR [DIR]... [report.KEY=VALUE]...",
        help="One or more run directories, and overrides of the report's settings.",
    ),
]
ReportOut = Annotated[
    Path | None, Option("--out", metavar="DIR", help="Where to write. Default: in the first run.")
]
Data = Annotated[str | None, Option(metavar="PATH", help="Overrides the study's data.")]
Out = Annotated[Path | None, Option(metavar="DIR", help="The run directory. Default: runs/NAME.")]
Backend = Annotated[
    Literal["local", "slurm"] | None,
    Option(
        help="Where jobs run. Default: as before; else local, or slurm with --site or --detach."
    ),
]
SiteFile = Annotated[Path | None, Option("--site", metavar="FILE", help="The cluster's settings.")]
Redo = Annotated[
    list[str] | None,
    Option(
        metavar="STAGE[:FILTER]",
        help="Recompute these trials and their dependents.",
        autocompletion=complete_filter,
    ),
]
Only = Annotated[
    list[str] | None,
    Option(
        metavar="FILTER",
        help="Run only these trials and their ancestors.",
        autocompletion=complete_filter,
    ),
]
Reuse = Annotated[
    list[Path] | None,
    Option(metavar="OTHER_DIR", help="Copy the trials of that run whose id, code and data match."),
]
DetachOrAttach = Annotated[
    bool | None,
    Option("--detach/--attach", help="Run the controller in a SLURM job. Default: as before."),
]
Detach = Annotated[bool, Option("--detach", help="Run the controller in a SLURM job.")]
Keep = Annotated[bool, Option("--keep", help="Reuse results whose code has changed.")]
RetryFailed = Annotated[bool, Option("--retry-failed", help="Retry failed trials.")]
Diff = Annotated[bool, Option("--diff", help="Show how the code of stored results has changed.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Watch = Annotated[bool, Option("--watch", help="Keep updating until the run ends.")]
DryRun = Annotated[bool, Option("--dry-run", help="Print the size, but delete nothing.")]
Outdated = Annotated[bool, Option("--outdated", help="Include trials no longer in the study.")]
Yes = Annotated[bool, Option("--yes", help="Delete outdated trials without asking.")]
