"""Galleries of the image files that selected trials wrote to their directories."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from analysis.aggregate.study_index import StudyIndex
from analysis.document import Block, EmbeddedImage, Gallery
from analysis.formatting import format_count
from analysis.records import Trial

MAX_EMBEDDED_BYTES = 3_000_000
"""The total size of the trial images that one page embeds, divided equally among the sheets."""
_MEDIA_TYPES = {b"\x89PNG\r\n\x1a\n": "image/png", b"\xff\xd8\xff": "image/jpeg"}


class _ImageSkippedError(Exception):
    """Raised when a trial's image cannot be embedded. The message completes "because it ..."."""


def build_galleries(index: StudyIndex, report_directory: Path) -> Iterator[Block]:
    """Yield a gallery per configured sheet and seed, and notes that count the omitted images.

    Seeds use the size limit in order. Only the first gallery of each sheet is expanded.
    """
    for name, sheet in index.settings.sheets.items():
        remaining_bytes = MAX_EMBEDDED_BYTES // len(index.settings.sheets)
        title, caption, is_collapsed = sheet.title or name, sheet.caption, False
        trials = index.filter_trials(sheet.stage, sheet.where, only_selected=True)
        skip_counts: Counter[str] = Counter()
        for seed in index.seeds.get(sheet.stage, ()):
            images = []
            for trial in (trial for trial in trials if trial.seed == seed):
                try:
                    path, content, media_type = _read_image(trial, sheet.file, remaining_bytes)
                except _ImageSkippedError as error:
                    skip_counts[str(error)] += 1
                    continue
                remaining_bytes -= len(content)
                label = index.names.format_conditions(trial.conditions) or trial.stage
                relative_path = os.path.relpath(path, report_directory.resolve())
                images.append(EmbeddedImage(label, "", content, relative_path, media_type))
            if images:
                yield Gallery(
                    title if seed is None else f"{title}, seed {seed}",
                    caption,
                    images,
                    is_collapsed,
                )
                caption, is_collapsed = "", True
        for reason, count in skip_counts.items():
            subject = f"{sheet.file} of {format_count(count, 'trial')}"
            yield f"{title}: {subject} is omitted, because it {reason}."


def _read_image(trial: Trial, file: str, max_bytes: int) -> tuple[Path, bytes, str]:
    """Return the resolved path, the content and the media type of `file` in `trial.dir`."""
    if trial.dir is None or not (trial.dir / file).is_file():
        raise _ImageSkippedError("does not exist")
    path = (trial.dir / file).resolve()
    if not path.is_relative_to(trial.dir.resolve()):
        raise _ImageSkippedError("links to a file outside the trial's directory")
    try:
        if path.stat().st_size > max_bytes:
            limit = f"{MAX_EMBEDDED_BYTES / 1e6:g} MB"
            raise _ImageSkippedError(f"would exceed the page's image limit of {limit}")
        content = path.read_bytes()
    except OSError as error:
        raise _ImageSkippedError(f"cannot be read ({error.strerror})") from error
    for signature, media_type in _MEDIA_TYPES.items():
        if content.startswith(signature):
            return path, content, media_type
    raise _ImageSkippedError("is neither PNG nor JPEG")
