"""The subcommand that checks a cluster with one small job."""

import textwrap
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import sweep
from fsaug.cli import options


def check_site(
    site_file: options.SiteFile = None,
    gpus: Annotated[
        int | None, Option(min=0, max=1, help="GPUs for each rank. Default: 1 if accepted.")
    ] = None,
    nodes: Annotated[
        int | None, Option(min=1, max=2, help="2 also checks the network between nodes.")
    ] = None,
    data: Annotated[Path | None, Option(exists=True, help="A path that jobs must see.")] = None,
    timeout: Annotated[float, Option(min=0, help="Minutes to wait, with the queue.")] = 30,
) -> None:
    """Check a cluster with one small job, and say what to put in the site file."""
    from fsaug.data.cache_files import get_cache_directory

    site = sweep.load_site(site_file) if site_file else None
    paths = [path.absolute() for path in (get_cache_directory(), data) if path and path.exists()]
    has_error = False
    for finding in sweep.check_site(
        site, gpus=gpus, nodes=nodes, paths=paths, timeout=60 * timeout
    ):
        advice = textwrap.indent(finding.advice, "try: ")
        text = textwrap.indent("\n".join(filter(None, [finding.detail, advice])), " " * 22)
        print(f"{finding.level:8}{finding.check:14}{text.lstrip()}", flush=True)
        has_error |= finding.level == "error"
    raise typer.Exit(int(has_error))
