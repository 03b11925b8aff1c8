"""The `fsaug` command. Subcommands import their libraries lazily, so that `--help` is fast."""

import sys
from typing import Annotated

import typer

import sweep
from fsaug.cli import doctor_command, image_commands, study_commands, trial_commands, try_command

app = typer.Typer(
    help="Resumable multi-seed sweeps, on this machine or on SLURM.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("run")(study_commands.run_study)
app.command("try")(try_command.try_trial)
app.command("augment")(image_commands.augment_images)
app.command("sample")(image_commands.sample_images)
app.command("plan")(study_commands.plan_study)
app.command("status")(study_commands.show_status)
app.command("history")(study_commands.show_history)
app.command("resume")(study_commands.resume_run)
app.command("take-over", hidden=True)(study_commands.replace_controller)
app.command("cancel")(trial_commands.cancel_run)
app.command("trials")(trial_commands.print_trials)
app.command("logs")(trial_commands.print_logs)
app.command("report")(study_commands.write_report)
app.command("curves")(study_commands.export_curves)
app.command("clean")(study_commands.clean_run)
app.command("doctor")(doctor_command.check_site)
app.command("init")(study_commands.print_preset)
app.command("data")(image_commands.describe_data)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"fsaug {version('fsaug')}")
        raise typer.Exit


@app.callback()
def _add_global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, help="Print the version.", is_eager=True
        ),
    ] = False,
) -> None:
    """Declare `--version`: Typer takes global options from this callback's signature."""


def main() -> None:
    """Run the command. A StudyError exits with status 2, and a RunError or OSError with 1."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app()
    except (sweep.StudyError, sweep.RunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, sweep.StudyError) else 1)
