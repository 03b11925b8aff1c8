"""List and open the files of a source, in a directory or an archive, without extracting any."""

import contextlib
import lzma
import os
import tarfile
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from fsaug.data import limits

_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_ZIP_UTF8_FLAG = 0x800
_ARCHIVE_ERRORS = (RuntimeError, zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError)
"""zipfile raises RuntimeError for an encrypted member or an unknown compression method."""


@dataclass(frozen=True)
class SourceFile:
    """A file or directory of a source, on disk or in an archive."""

    path: PurePosixPath
    """The path relative to the source."""
    disk_path: Path
    """The file itself, or the archive that contains it."""
    size: int
    """The size in bytes."""
    open: Callable[[], IO[bytes]]
    """Opens the file for reading. Raises ValueError if it is not a regular file."""
    is_directory: bool = False
    in_archive: bool = False

    def __str__(self) -> str:
        return f"{self.disk_path} ({self.path})" if self.in_archive else str(self.disk_path)

    def read_lines(self) -> list[str]:
        """Return the lines of a short UTF-8 text file, such as a list of class names."""
        return self.read_text(limits.MAX_TEXT_BYTES).splitlines()

    def read_text(self, max_bytes: int) -> str:
        """Return the text of a UTF-8 file. Raise ValueError if it has more than `max_bytes`."""
        if self.size > max_bytes:
            raise ValueError(f"over the limit of {max_bytes:,} bytes for class names and labels")
        with self.open() as stream:
            try:
                return stream.read().decode("utf-8-sig")
            except UnicodeDecodeError:
                raise ValueError("not UTF-8 text. Save it as UTF-8") from None


@contextlib.contextmanager
def prefix_errors_with_path(path: object) -> Iterator[None]:
    """Re-raise a read or format error as a ValueError whose message starts with `path`."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    except PermissionError as error:
        raise ValueError(f"{path}: no permission to read it") from error
    except (OSError, EOFError, *_ARCHIVE_ERRORS) as error:
        raise ValueError(
            f"{path}: truncated, damaged or unreadable ({error}). "
            "Copy or download it again, and give its path with --data"
        ) from error


def list_disk_files(source: Path) -> list[SourceFile]:
    """Return `source` if it is a file, or else all files and directories in it but hidden ones."""
    if not source.is_dir():
        return [_describe_disk_file(source, source.name)]
    files = []
    for file in _walk_directory(source, "", frozenset()):
        files.append(file)
        with prefix_errors_with_path(source):
            limits.check_count(len(files), "files")
    return files


def expand_archives(
    files: Sequence[SourceFile], archive_names: Collection[str], stack: contextlib.ExitStack
) -> list[SourceFile]:
    """Replace each archive that is the only file, or is named in `archive_names`, by its members.

    The archives stay open until `stack` is closed. Members keep their stored order, the only one
    in which a compressed tar file is read without rewinding.
    """
    archives = [file for file in files if _is_archive(file)]
    if len(files) > 1:
        archives = [archive for archive in archives if archive.path.name in archive_names]
    expanded = [file for file in files if file not in archives]
    for path in (archive.disk_path for archive in archives):
        iter_members = _iter_zip_members if path.suffix.lower() == ".zip" else _iter_tar_members
        with prefix_errors_with_path(path):
            for count, member in enumerate(iter_members(path, stack), 1):
                limits.check_count(count, "files")
                if member.path.parts and not any(map(_is_hidden, member.path.parts)):
                    expanded.append(member)
    return expanded


def _is_archive(file: SourceFile) -> bool:
    return not file.is_directory and file.disk_path.name.lower().endswith(_ARCHIVE_SUFFIXES)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _normalise_path(name: str) -> PurePosixPath:
    """Return `name` as a relative path in NFC, since macOS stores accented letters decomposed."""
    text = unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))
    return PurePosixPath(text.lstrip("/"))


def _raise_not_regular_file() -> IO[bytes]:
    raise ValueError("a broken link, or not a regular file")


def _describe_disk_file(path: Path, name: str) -> SourceFile:
    if path.is_file():
        return SourceFile(_normalise_path(name), path, path.stat().st_size, lambda: path.open("rb"))
    return SourceFile(_normalise_path(name), path, 0, _raise_not_regular_file, path.is_dir())


def _walk_directory(path: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[SourceFile]:
    """Yield the tree under `path` depth first, in sorted order, following symbolic links."""
    if (real_path := path.resolve()) in ancestors:  # a symbolic link cycle
        return
    with prefix_errors_with_path(path):
        names = sorted(child.name for child in path.iterdir() if not _is_hidden(child.name))
    for name in names:
        file = _describe_disk_file(path / name, prefix + name)
        yield file
        if file.is_directory:
            yield from _walk_directory(file.disk_path, f"{prefix}{name}/", ancestors | {real_path})


def _decode_zip_name(member: zipfile.ZipInfo) -> str:
    """Return the name of `member`. macOS and Info-ZIP write UTF-8 without setting its flag."""
    if not member.flag_bits & _ZIP_UTF8_FLAG:
        with contextlib.suppress(UnicodeError):  # then it is in code page 437, as specified
            return member.filename.encode("cp437").decode()
    return member.filename


def _iter_zip_members(path: Path, stack: contextlib.ExitStack) -> Iterator[SourceFile]:
    archive = stack.enter_context(zipfile.ZipFile(path))
    for member in archive.infolist():
        name = _decode_zip_name(member).replace("\\", "/")  # PowerShell writes backslashes
        size, opener = member.file_size, partial(archive.open, member)
        yield SourceFile(_normalise_path(name), path, size, opener, name.endswith("/"), True)


def _iter_tar_members(path: Path, stack: contextlib.ExitStack) -> Iterator[SourceFile]:
    """Yield the members of a tar file, then verify that it is complete.

    tarfile treats a truncated or corrupt header as the end of the archive, and stops before gzip's
    checksum. So the block after the listing must be the second empty one, and the rest is read.
    """
    try:
        archive = stack.enter_context(tarfile.open(path))  # noqa: SIM115
    except tarfile.ReadError as error:  # its message has a line per compression method tried
        raise tarfile.ReadError("not a tar archive") from error

    def open_member(member: tarfile.TarInfo) -> IO[bytes]:
        stream = archive.extractfile(member) if member.isfile() else None
        return stream or _raise_not_regular_file()

    for member in archive:
        name, opener = _normalise_path(member.name), partial(open_member, member)
        yield SourceFile(name, path, member.size, opener, member.isdir(), True)
    assert archive.fileobj is not None
    if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("no end-of-archive marker")
    while archive.fileobj.read(2**20):
        pass
