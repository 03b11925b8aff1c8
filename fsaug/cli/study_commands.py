"""The subcommands that launch, inspect and manage a run of any study."""

import dataclasses
import gc
import json
import shlex
import sys
from pathlib import Path
from typing import Any

import typer

import sweep
from fsaug.cli import options
from fsaug.studies import find_preset, is_augmentation, load_study

_TAKE_OVER_COMMAND = (sys.executable, "-P", "-m", "fsaug", "take-over")


def run_study(
    source: options.Study,
    overrides: options.Overrides = None,
    data: options.Data = None,
    out: options.Out = None,
    on: options.Backend = None,
    site_file: options.SiteFile = None,
    detach: options.Detach = False,
    keep: options.Keep = False,
    redo: options.Redo = None,
    retry_failed: options.RetryFailed = False,
    only: options.Only = None,
    reuse: options.Reuse = None,
) -> None:
    """Run a study's unfinished trials, and write its report."""
    study = load_study(source, overrides or (), data=data)
    site = sweep.load_site(site_file) if site_file else None
    scope = {"keep": keep, "retry_failed": retry_failed, "only": only or (), "reuse": reuse or ()}
    launch_study(study, out, redo, on=on, site=site, detach=detach, **scope)


def plan_study(
    source: options.Study,
    overrides: options.Overrides = None,
    data: options.Data = None,
    out: options.Out = None,
    on: options.Backend = None,
    site_file: options.SiteFile = None,
    redo: options.Redo = None,
    only: options.Only = None,
    reuse: options.Reuse = None,
    diff: options.Diff = False,
    as_json: options.AsJson = False,
) -> None:
    """Validate a study, and show its trials and estimated cost."""
    study = load_study(source, overrides or (), data=data)
    site = sweep.load_site(site_file) if site_file else None
    plan = sweep.plan(
        study, out, on=on, site=site, redo=redo or (), only=only or (), reuse=reuse or (), diff=diff
    )
    print(json.dumps(dataclasses.asdict(plan), default=str) if as_json else plan)


def show_status(
    directory: options.RunDirectory, watch: options.Watch = False, as_json: options.AsJson = False
) -> None:
    """Show a run's progress, and why trials failed."""
    if not watch:
        gc.disable()  # A collection would only scan a large run's objects.
    sweep.show_status(directory, watch=watch, as_json=as_json)
    gc.freeze()  # Otherwise the exit spends a second on collecting a large run's objects.


def show_history(directory: options.RunDirectory, as_json: options.AsJson = False) -> None:
    """List a run's launches: time, command line, commit and what changed."""
    launches = sweep.history(directory)
    print(json.dumps(launches) if as_json else sweep.format_history(launches))


def resume_run(
    directory: options.RunDirectory,
    on: options.Backend = None,
    site_file: options.SiteFile = None,
    detach: options.DetachOrAttach = None,
    retry_failed: options.RetryFailed = False,
) -> None:
    """Resume a run with the study and code of its last launch."""
    site = sweep.load_site(site_file) if site_file else None
    _print_outcome(
        sweep.resume(directory, on=on, site=site, detach=detach, retry_failed=retry_failed)
    )


def replace_controller(directory: options.RunDirectory, controller: int) -> None:
    """Control a run that was just launched, in a process without the libraries of its stages."""
    _print_outcome(sweep.take_over(directory, controller))


def write_report(arguments: options.ReportArguments, out: options.ReportOut = None) -> None:
    """Write the report of a running or finished study, or compare runs with the first."""
    first, *rest = arguments
    overrides = [text for text in rest if "=" in text and not Path(text).is_dir()]
    others = [text for text in rest if text not in overrides]
    results = sweep.report(first, *others, overrides=overrides, to=out)
    _print_report(results)


def export_curves(directory: options.RunDirectory, watch: options.Watch = False) -> None:
    """Write the trials' curves for TensorBoard."""
    print(f"View them with: tensorboard --logdir {directory / 'tensorboard'}", flush=True)
    sweep.export_curves(directory, watch=watch)


def clean_run(
    directory: options.RunDirectory,
    dry_run: options.DryRun = False,
    outdated: options.Outdated = False,
    yes: options.Yes = False,
) -> None:
    """Delete the files of finished trials that were not selected."""

    def confirm_outdated(lines: list[str]) -> bool:
        print("Outdated trials, which may include models that an earlier launch selected:")
        print(*(f"  {line}" for line in lines), sep="\n", flush=True)
        if yes or dry_run:
            return True
        if not sys.stdin.isatty():
            raise sweep.StudyError(
                "nothing was deleted: without a terminal, --outdated needs --yes"
            )
        return typer.confirm("Delete their files?", abort=True)

    trial_count, byte_count = sweep.clean(
        directory, outdated=outdated, dry_run=dry_run, confirm=confirm_outdated
    )
    verb = "Would free" if dry_run else "Freed"
    print(f"{verb} {byte_count / 1e6:,.1f} MB from {trial_count} trials.")


def print_preset(preset: options.Preset = "quickstart") -> None:
    """Print a preset in full, as a study file to edit."""
    print(load_study(find_preset(preset)).as_yaml(), end="")


def launch_study(study: sweep.Study, out: Path | None, redo: options.Redo, **settings: Any) -> None:
    """Call `sweep.run`, forwarding `settings`, and print the outcome."""
    _print_outcome(sweep.run(study, out, redo=redo or (), successor=_TAKE_OVER_COMMAND, **settings))


def _print_outcome(results: sweep.Results) -> None:
    """Print the report, or how to follow a detached run. Exit with 1 if a trial did not succeed."""
    quoted_directory = shlex.quote(str(results.dir))
    if results.controller_job or results.is_handed_over:
        if job := results.controller_job:
            print(f"The controller runs in SLURM job {job}, and you may log out.")
        print(f"Follow it with: fsaug status {quoted_directory} --watch")
        if is_augmentation(results):
            print(
                f"Then collect the images and the classifier with: fsaug report {quoted_directory}"
            )
        return
    _print_report(results)
    if results.is_part_ok and not results.ok:
        print(f"The trials of --only are done. Run the rest with: fsaug resume {quoted_directory}")
    elif not results.ok:
        print(f"Not every trial ended well. See: fsaug status {quoted_directory}", file=sys.stderr)
        raise typer.Exit(1)


def _print_report(results: sweep.Results) -> None:
    """Print the main table; for a finished `augment` run, write `result/` and print its summary."""
    if is_augmentation(results) and results.ok and results.report_dir == results.dir / "report":
        from fsaug.augment.result_writer import write_results

        print(write_results(results))
    else:
        print(f"{results.table}\n\nReport: {results.report_dir / 'report.html'}")
