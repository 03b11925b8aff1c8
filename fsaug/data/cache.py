"""The cache of decoded sources, and its keys.

    decoded/KEY/data/           the image set; KEY is a hash of the source's content
    decoded/KEY/data-large.zip  larger copies of the images, for pretrained backbones
    decoded/KEY/findings.json   the diagnostics; outside data/, so that they affect no trial id
    stamps/STAMP                KEY; STAMP is a hash of the source's paths, sizes and timestamps

A source whose stamp is stored is looked up without reading any of its files.
"""

import contextlib
import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from fsaug.data import imageset, large_images, pixels
from fsaug.data.cache_files import get_cache_directory, write_atomically
from fsaug.data.readers.decoded import DecodedSource
from fsaug.data.source_files import SourceFile, prefix_errors_with_path

_DECODER_VERSION = 2
"""Increment this whenever a reader returns other pixels or labels for the same source."""


@dataclass(frozen=True)
class SourceDiagnostics:
    """What a reader reported about a source. `DecodedSource` describes the fields."""

    kind: str
    problems: list[str]
    notes: list[str]


type CacheEntry = tuple[Path, SourceDiagnostics]
"""The directory of a decoded image set, and the diagnostics of its source."""


def compute_key(*parts: object) -> str:
    """Hash JSON-serialisable `parts` together with the format and decoder versions."""
    text = json.dumps([imageset.FORMAT_VERSION, _DECODER_VERSION, parts])
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def compute_stamp(files: Sequence[SourceFile]) -> tuple[str, float]:
    """Return a hash of the paths, sizes and timestamps of `files`, and their latest ctime."""
    metadata, change_time = [], 0.0
    for file in files:
        metadata.append([str(file.disk_path)])
        if file.size:
            status = file.disk_path.stat()
            metadata[-1].append(f"{file.size} {status.st_mtime_ns} {status.st_ctime_ns}")
            change_time = max(change_time, status.st_ctime)
    return compute_key(metadata), change_time


def compute_content_key(files: Sequence[SourceFile], selected_files: Sequence[SourceFile]) -> str:
    """Hash the names and sizes of `files`, and the bytes of the reader's `selected_files`."""
    digests = []
    for path in dict.fromkeys(file.disk_path for file in selected_files if file.size):
        with prefix_errors_with_path(path), path.open("rb") as stream:
            digests.append(hashlib.file_digest(stream, "sha256").hexdigest())
    return compute_key([(str(file.path), file.size, file.is_directory) for file in files], digests)


def load_entry(key: str) -> CacheEntry:
    """Return the entry for `key`. Raise OSError or ValueError if a file is missing or corrupt."""
    directory = get_cache_directory() / "decoded" / key
    diagnostics = SourceDiagnostics(**json.loads((directory / "findings.json").read_bytes()))
    imageset.load(directory / "data")
    return directory / "data", diagnostics


def load_or_create_entry(key: str, decode: Callable[[], DecodedSource]) -> CacheEntry:
    """Return the entry for `key`, first storing the result of `decode` if none is valid."""
    with contextlib.suppress(OSError, ValueError):
        return load_entry(key)
    decoded = decode()
    images = pixels.remove_equal_channels(decoded.images)
    originals = imageset.find_originals(images) if decoded.originals is None else decoded.originals
    # Another process may have stored the entry meanwhile, and its jobs may have the files open.
    with contextlib.suppress(OSError, ValueError):
        return load_entry(key)
    directory = get_cache_directory() / "decoded" / key
    image_set = imageset.ImageSet(
        images, decoded.labels, decoded.class_names, originals, decoded.value_ranges
    )
    large_images.save_archive(directory / "data", decoded.large_images)
    imageset.save_image_set(image_set, directory / "data")
    diagnostics = SourceDiagnostics(decoded.kind, decoded.problems, decoded.notes)
    with write_atomically(directory / "findings.json") as file:
        file.write(json.dumps(asdict(diagnostics)).encode())
    return load_entry(key)
