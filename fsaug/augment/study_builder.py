"""Build the study of `fsaug augment` from the command's arguments."""

import json
from collections.abc import Sequence
from pathlib import Path

import sweep
from fsaug import data
from fsaug.augment.conclusion import NO_GENERATOR_SENTENCE
from fsaug.data.folds import FINAL_FOLD
from fsaug.data.preparation import prepare_unlabelled, resolve_source
from fsaug.data.scarce_dataset import PretrainingData, assemble_dataset, load_dataset_info
from fsaug.models.storage import load_tensors
from fsaug.stages.common.file_names import (
    CLASSIFIER_FILE,
    GAN_FILE,
    QUICK_CLASSIFIER_FILE,
    RESULT_DIRECTORY,
    SPLIT_FILE,
)

_STUDIES = {path.stem: path for path in Path(__file__).parent.glob("*.yaml")}
_NO_BACKBONE = "none"
_COLOUR_STEPS = {"classifier": (500, 250), "gan": (500, 250), "finetune": (100, 50)}
"""`steps` and `evaluate_every` for colour data beside a pretrained backbone, which the narrow
networks do not rival in minutes."""
_NETWORK_FILES = {"classifier": CLASSIFIER_FILE, "gan": GAN_FILE}
_MAX_FOLD_COUNT = 100


def build_study(
    images: str | Path,
    overrides: Sequence[str] = (),
    *,
    source: str | Path | None = None,
    unlabelled: str | Path | None = None,
    pretrained: str | Path | None = None,
    backbone: str | None = None,
    scarce_below: int | None = None,
    out: str | Path | None = None,
) -> tuple[sweep.Study, str]:
    """Decode a user's images into the cache, and build the study that augments them.

    Args:
        images: The user's labelled images: any source that `data.prepare` accepts.
        overrides: `KEY=VALUE` overrides of the study.
        source: A source of further classes, which are only used for pretraining.
        unlabelled: A directory or archive of unlabelled images of the scarce classes.
        pretrained: A run directory whose classifier and GAN replace pretraining.
        backbone: `timm:NAME`, a directory with a timm model, or "none". None is the study's.
        scarce_below: A class with fewer images is scarce. None derives it from the largest class.
        out: The run directory. It is only checked to be outside the inputs, where the next call
            would read its images as data.

    Returns:
        The study, and a description of the classes for the terminal.

    Raises:
        sweep.StudyError: An argument or an override is invalid, or the images are unusable.
    """
    if source is not None and pretrained is not None:
        raise sweep.StudyError("--pretrained replaces pretraining, so it conflicts with --source")
    for path in filter(None, (images, source, unlabelled)):
        if out is not None and _resolve_path(out).is_relative_to(_resolve_path(path)):
            raise sweep.StudyError(f"--out {out} is inside {path}; give a directory outside it")
    pretraining, defaults = (None, []) if pretrained is None else _load_pretrained_run(pretrained)
    try:
        directory = assemble_dataset(
            labelled := _load_source(images),
            None if source is None else _load_source(source),
            None
            if unlabelled is None
            else data.load(prepare_unlabelled(_resolve_path(unlabelled), labelled.value_ranges)),
            pretraining,
            scarce_below,
            has_backbone=backbone != _NO_BACKBONE,
        )
    except (OSError, ValueError) as error:
        raise sweep.StudyError(str(error)) from None
    info = load_dataset_info(directory)
    lines = [info.format_summary()]
    if backbone == _NO_BACKBONE:
        defaults += ["stages.backbone=null", "stages.head.needs=[samples]"]
    elif backbone is not None:
        defaults.append(f"stages.backbone.params.architecture={_quote_text(backbone)}")
    if pretraining or info.can_pretrain:
        study_file = _STUDIES["pretrained" if pretraining else "augment"]
        if unlabelled is not None:
            defaults.append("stages.finetune.params.alpha=1")
        if not pretraining and backbone != _NO_BACKBONE and labelled.images.shape[1] == 3:
            defaults += [
                f"stages.{stage}.params={{steps: {steps}, evaluate_every: {interval}}}"
                for stage, (steps, interval) in _COLOUR_STEPS.items()
            ]
        folds = _list_folds(sweep.load_study(study_file, [*defaults, *overrides], presets=_STUDIES))
        defaults.append(f"stages.supports.across.fold={json.dumps(folds)}")
    else:
        study_file = _STUDIES["backbone-only"]
        lines.append(NO_GENERATOR_SENTENCE)
    study = sweep.load_study(study_file, [*defaults, *overrides], data=directory, presets=_STUDIES)
    if out is not None and "backbone" in study.stages:
        quick_path = Path(out, RESULT_DIRECTORY, QUICK_CLASSIFIER_FILE)
        lines.append(f"When the stage `backbone` is done, a first classifier is in {quick_path}")
    return study, "\n".join(lines)


def _quote_text(text: str | Path) -> str:
    return json.dumps(str(text), ensure_ascii=False)


def _resolve_path(path: str | Path) -> Path:
    return Path(path).expanduser().resolve()


def _load_source(source: str | Path) -> data.ImageSet:
    return data.load(data.prepare(resolve_source(source)))


def _list_folds(study: sweep.Study) -> list[int | str]:
    """Return the values of the condition `fold`: FINAL_FOLD, then the fold numbers."""
    count = study.stages["split"].params.get("folds") if "split" in study.stages else None
    if not isinstance(count, int) or not 2 <= count <= _MAX_FOLD_COUNT:
        raise sweep.StudyError(
            f"stages.split.params.folds: give an integer from 2 to {_MAX_FOLD_COUNT}, not {count}"
        )
    return [FINAL_FOLD, *range(1, count + 1)]


def _load_pretrained_run(run: str | Path) -> tuple[PretrainingData, list[str]]:
    """Return the training data of the run's first seed, and overrides that load its networks."""
    results = sweep.Results(run)
    if results.functions.get("gan", "").startswith("fsaug.stages.scarce.pretrained:"):
        raise sweep.StudyError(f"--pretrained {run} took its networks from another run: give that")
    # Use the first seed with a finished GAN: an earlier one may have finished only its classifier.
    seed = next((key["seed"] for key, _ in results.choices("gan")), None)
    paths = {}
    for stage, name in {**_NETWORK_FILES, "split": SPLIT_FILE}.items():
        trials = [trial for key, trial in results.choices(stage) if key["seed"] == seed]
        if not trials or not (trials[0].dir / name).is_file():
            raise sweep.StudyError(
                f"--pretrained {run} has no finished stages split, classifier and gan. Give a run "
                "of a preset or of `fsaug augment`, or finish this one with `fsaug resume`"
            )
        paths[stage] = trials[0].dir / name
    images = None
    if results.data and results.data.exists():
        images = data.load(results.data).images[load_tensors(paths["split"])["source"].numpy()]
    overrides = [
        f"stages.{stage}.params.file={_quote_text(paths[stage])}" for stage in _NETWORK_FILES
    ]
    return PretrainingData(load_tensors(paths["gan"])["shape"]["channels"], images), overrides
