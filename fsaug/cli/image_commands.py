"""The subcommands that work on images: `augment`, `sample` and `data`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import sweep
from fsaug.cli import options
from fsaug.cli.study_commands import launch_study


def augment_images(
    images: Annotated[str, Argument(metavar="IMAGES", help="One subdirectory per class.")],
    out: Annotated[Path, Option(metavar="DIR", help="The run directory.")],
    overrides: options.Overrides = None,
    source: Annotated[
        str | None, Option(metavar="PATH", help="More classes to pretrain on.")
    ] = None,
    unlabelled: Annotated[
        Path | None, Option(metavar="PATH", help="Unlabelled images of the scarce classes.")
    ] = None,
    pretrained: Annotated[
        Path | None, Option(metavar="RUN", help="A run whose networks replace pretraining.")
    ] = None,
    backbone: Annotated[
        str | None,
        Option(metavar="NAME", help="timm:NAME, a model's directory, or none. Default: DINOv2."),
    ] = None,
    scarce_below: Annotated[
        int | None, Option(metavar="N", help="A class with fewer than N images is scarce.")
    ] = None,
    on: options.Backend = None,
    site_file: options.SiteFile = None,
    detach: options.Detach = False,
    keep: options.Keep = False,
    redo: options.Redo = None,
    retry_failed: options.RetryFailed = False,
) -> None:
    """Train a classifier for your scarce classes, and test if generated images help."""
    from fsaug.augment.study_builder import build_study

    site = sweep.load_site(site_file) if site_file else None
    study, description = build_study(
        images,
        overrides or (),
        source=source,
        unlabelled=unlabelled,
        pretrained=pretrained,
        backbone=backbone,
        scarce_below=scarce_below,
        out=out,
    )
    print(description, flush=True)
    launch_study(
        study, out, redo, on=on, site=site, detach=detach, keep=keep, retry_failed=retry_failed
    )


def sample_images(
    directory: options.RunDirectory,
    out: Annotated[Path, Option(metavar="DIR", help="A new directory for the images.")],
    filters: Annotated[
        list[str] | None,
        Argument(metavar="[KEY=VALUE]...", help="Use the first matching generator: seed=1 k=5."),
    ] = None,
    per_class: Annotated[int, Option(metavar="N", help="Images per class.")] = 100,
    sigma: Annotated[
        float | None, Option(help="The standard deviation of the noise. Default: the run's.")
    ] = None,
    noise_seed: Annotated[int, Option(help="The seed of the noise.")] = 0,
    png: Annotated[bool, Option(help="Write PNG files as well as the HDF5 file.")] = True,
) -> None:
    """Generate more images from a finished run."""
    from fsaug.more_samples import sample

    where = {key: value for key, _, value in (text.partition("=") for text in filters or ())}
    print(
        sample(directory, out, per_class, where=where, sigma=sigma, noise_seed=noise_seed, png=png)
    )


def describe_data(
    path: Annotated[str, Argument(help="A data set's path or name.")],
    sheet: Annotated[Path, Option(help="The contact sheet's path.")] = Path("contact-sheet.png"),
) -> None:
    """Describe and check a data set, and write a contact sheet."""
    from fsaug.data.summary import describe_source

    try:
        print(describe_source(path, sheet))
    except (OSError, ValueError) as error:
        raise sweep.StudyError(str(error)) from None
