"""Write the `result` directory of a finished `fsaug augment` run."""

import base64
import json
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

import sweep
from fsaug.augment.conclusion import NO_GENERATOR_SENTENCE, format_choice, format_conclusion
from fsaug.augment.paired_test import MIN_DISCORDANT_PAIRS, compare_classifiers
from fsaug.data.export import IMAGES_DIRECTORY, export_images
from fsaug.data.folds import FINAL_FOLD
from fsaug.data.scarce_dataset import ScarceDatasetInfo, load_dataset_info
from fsaug.data.staging import stage_files
from fsaug.samples import SAMPLES_FILE, SHEET_FILE
from fsaug.stages.common import file_names, selection

FORMAT_VERSION = 1
_BASELINE_FILE = "classifier-baseline.pt"
_RELEASE_0_1_KEYS = {"baseline": "trained-augment", "augmented": "trained-generated"}
"""The candidate of each key in the predictions of release 0.1.0, whose `head` made no choice."""


def write_results(results: sweep.Results) -> str:
    """Write the images, the classifiers and the report, and return a summary for the terminal."""
    info = load_dataset_info(results.choices("split")[0][1].dir)
    predictions = _load_predictions(results)
    chosen, sources = _choose_classifiers(results, predictions)
    report = _build_report(info, predictions, chosen)
    output_directory = results.dir / file_names.RESULT_DIRECTORY
    lines = [*report["finding"], ""]
    with stage_files(output_directory, results.dir) as staging_directory:
        directory_names, sheet = {}, None
        if "samples" in results.functions:
            samples_directory = _get_final_directory(results, "samples")
            sources[SAMPLES_FILE] = samples_directory / SAMPLES_FILE
            directory_names = export_images(sources[SAMPLES_FILE], staging_directory)
            sheet = (samples_directory / SHEET_FILE).read_bytes()
            lines.append(f"Images:     {output_directory / IMAGES_DIRECTORY} and {SAMPLES_FILE}")
        for name, source in sources.items():
            shutil.copy(source, staging_directory / name)
        (staging_directory / "report.json").write_text(json.dumps(report, indent=1))
        html = _render_html(report, info, directory_names, sheet)
        (staging_directory / "report.html").write_text(html, encoding="utf-8")
    # An earlier launch with other settings may have written files that this one lacks.
    for name in {SAMPLES_FILE, file_names.QUICK_CLASSIFIER_FILE} - sources.keys():
        (output_directory / name).unlink(missing_ok=True)
    if sheet is None:
        shutil.rmtree(output_directory / IMAGES_DIRECTORY, ignore_errors=True)
    lines.append(f"Classifier: {output_directory / file_names.CLASSIFIER_FILE}")
    return "\n".join([*lines, f"Report:     {output_directory / 'report.html'}"])


def _choose_classifiers(
    results: sweep.Results, predictions: dict[str, np.ndarray]
) -> tuple[str, dict[str, Path]]:
    """Return the chosen candidate, and the source of each classifier file in the result."""
    directories = [trial.dir for _, trial in results.choices("backbone")]
    if "head" in results.functions:
        directories.append(_get_final_directory(results, "head"))
    if (directories[-1] / _BASELINE_FILE).exists():  # release 0.1.0
        names = file_names.CLASSIFIER_FILE, _BASELINE_FILE
        return _RELEASE_0_1_KEYS["augmented"], {name: directories[-1] / name for name in names}
    # The stage `backbone` saves only its best candidate.
    paths = {
        name: path
        for name in selection.CANDIDATES
        for directory in directories
        if (path := directory / file_names.CANDIDATE_FILE.format(name)).exists()
    }
    arguments = predictions["labels"], {name: predictions[name] for name in paths}
    chosen, baseline = selection.choose_candidate(*arguments), selection.choose_baseline(*arguments)
    sources = {file_names.CLASSIFIER_FILE: paths[chosen], _BASELINE_FILE: paths[baseline]}
    if results.choices("backbone"):
        quick = next(path for path in paths.values() if path.parent == directories[0])
        sources[file_names.QUICK_CLASSIFIER_FILE] = quick
    return chosen, sources


def _get_final_directory(results: sweep.Results, stage: str) -> Path:
    """Return the directory of the trial of `stage` that was trained on all images."""
    if trials := [trial for key, trial in results.choices(stage) if key["fold"] == FINAL_FOLD]:
        return trials[-1].dir
    raise sweep.StudyError(
        f"{results.dir} has no samples and head for the fold `{FINAL_FOLD}`: keep that value in "
        "stages.supports.across.fold"
    )


def _load_predictions(results: sweep.Results) -> dict[str, np.ndarray]:
    """Return the held-out `rows` in order, their `labels`, and each candidate's predictions."""
    tables = []
    for stage in ("backbone", "head"):
        paths = [trial.dir / file_names.PREDICTIONS_FILE for _, trial in results.choices(stage)]
        if folds := [dict(np.load(path)) for path in paths]:
            tables.append({key: np.concatenate([fold[key] for fold in folds]) for key in folds[0]})
    predictions: dict[str, np.ndarray] = {}
    rows = np.sort(tables[-1]["rows"])  # `head` may run only some of the folds
    for table in tables:
        table_rows, order = np.unique(table["rows"], return_index=True)
        if len(table_rows) < len(table["rows"]):
            raise sweep.StudyError(
                f"{results.dir} scores an image more than once, which invalidates the paired test: "
                "use no condition other than `fold`"
            )
        indices = order[np.isin(table_rows, rows)]
        predictions |= {_RELEASE_0_1_KEYS.get(key, key): table[key][indices] for key in table}
    return predictions


def _compute_percentage(is_correct: np.ndarray, weights: np.ndarray | None = None) -> float | None:
    return 100 * float(np.average(is_correct, weights=weights)) if len(is_correct) else None


def _build_report(
    info: ScarceDatasetInfo, predictions: dict[str, np.ndarray], chosen: str
) -> dict[str, Any]:
    """Return the content of report.json. The paired test is on the backbone of `chosen`."""
    labels = predictions["labels"]
    is_scarce = np.isin(labels, info.scarce)
    hits = {
        name: predictions[name] == labels for name in selection.CANDIDATES if name in predictions
    }
    candidates = {
        name: {
            "name": name,
            "description": selection.CANDIDATES[name],
            "scarce": _compute_percentage(hits[name][is_scarce]),
            "plentiful": _compute_percentage(hits[name][~is_scarce]),
            "balanced": _compute_percentage(hits[name], selection.compute_image_weights(labels)),
        }
        for name in hits
    }
    backbone = chosen.partition("-")[0]
    is_correct = {"baseline": hits[f"{backbone}-augment"], "chosen": hits[chosen]}
    scarce, plentiful, finding = None, None, [NO_GENERATOR_SENTENCE]
    if f"{backbone}-generated" in hits:
        is_correct["augmented"] = hits[f"{backbone}-generated"]
        scarce, plentiful = (
            compare_classifiers(is_correct["baseline"][mask], is_correct["augmented"][mask])
            for mask in (is_scarce, ~is_scarce)
        )
        finding = format_conclusion(scarce, plentiful)
    class_rows = [
        {
            "name": info.class_names[label],
            "label": label,
            "scarce": info.counts[label] < info.scarce_below,
            "images": info.counts[label],
            "scored": int((labels == label).sum()),
            **{
                f"right_{name}": int(is_correct[name][labels == label].sum()) for name in is_correct
            },
        }
        for label in info.scarce + info.plentiful
    ]
    return {
        "format_version": FORMAT_VERSION,
        "finding": [*finding, format_choice(candidates[chosen])],
        "chosen": chosen,
        "candidates": list(candidates.values()),
        "notes": info.notes,
        "scarce": asdict(scarce) if scarce else None,
        "plentiful": asdict(plentiful) if plentiful else None,
        "classes": class_rows,
    }


def _render_html(
    report: dict[str, Any],
    info: ScarceDatasetInfo,
    directory_names: dict[int, str],
    sheet: bytes | None,
) -> str:
    template = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    return jinja2.Template(template, autoescape=True, undefined=jinja2.StrictUndefined).render(
        **report,
        info=info,
        directory_names=directory_names,
        min_discordant_pairs=MIN_DISCORDANT_PAIRS,
        sheet_base64=sheet and base64.b64encode(sheet).decode(),
    )
