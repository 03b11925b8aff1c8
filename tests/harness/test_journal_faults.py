"""Journals and atomic writes under damaged lines and a shared file system's transient errors."""

import errno
import os
import random
from pathlib import Path

import pytest

from sweep import file_system
from sweep.atomic_write import write_atomically, write_file
from sweep.journal import Journal
from sweep.store.cache_files import build_cache_file


@pytest.fixture(autouse=True)
def no_retry_delay(monkeypatch):
    monkeypatch.setattr(file_system, "RETRY_DELAYS_SECONDS", (0,) * 40)


def inject_errors(monkeypatch, owner, name, rng):
    """Make a third of the calls of `owner.name` fail, half of those after taking effect."""
    function = getattr(owner, name)

    def call(*arguments, **options):
        if rng.random() > 1 / 3:
            return function(*arguments, **options)
        if name != "open" and rng.random() < 0.5:
            function(*arguments, **options)
        raise OSError(rng.choice([errno.ESTALE, errno.EIO]), "injected")

    monkeypatch.setattr(owner, name, call)


def test_transient_errors_neither_lose_nor_repeat_records(tmp_path, monkeypatch):
    rng, path = random.Random(0), tmp_path / "journal.jsonl"
    reader, expected, actual = Journal(path), [], []
    with monkeypatch.context() as patch:
        for name in ("open", "fsync", "fstat", "replace", "listdir"):
            inject_errors(patch, os, name, rng)
        inject_errors(patch, Path, "open", rng)
        for index in range(30):
            records = [{"e": index, "part": part} for part in range(rng.randrange(4))]
            Journal(path).append(records)
            expected += records
            actual += reader.read()
            write_file(tmp_path / "file", str(index))
            assert file_system.read_file(tmp_path / "file") == str(index).encode()
            assert sorted(file_system.list_directory(tmp_path)) == ["file", "journal.jsonl"]
    assert actual == expected == list(Journal(path).read())
    assert reader.damaged_line_count == 0


def test_failed_flush_of_callers_file_is_not_published(tmp_path, monkeypatch):
    errors, fsync = [OSError(errno.EIO, "injected")], os.fsync

    def fail_once(descriptor):
        if errors:
            raise errors.pop()
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fail_once)
    with pytest.raises(OSError, match="injected"), write_atomically(tmp_path / "file") as path:
        path.write_text("content")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("number", [errno.EIO, errno.ENOSPC])
def test_lasting_error_names_the_file(tmp_path, monkeypatch, number):
    def fail(descriptor):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=f"{os.strerror(number)}.*ledger.jsonl"):
        Journal(tmp_path / "ledger.jsonl").append([{"e": 1}])
    with pytest.raises(OSError, match=f"{os.strerror(number)}.*run.json"):
        write_file(tmp_path / "run.json", "{}")


def test_reader_waits_at_hole_until_it_is_filled_or_final(tmp_path):
    path = tmp_path / "journal.jsonl"
    path.write_bytes(b'{"e":1}\n\0\0\0\0\0\0\0\n{"e":3}\n')
    waiting, skipping = Journal(path), Journal(path, waits_at_holes=False)
    assert list(waiting.read()) == [{"e": 1}]
    assert list(skipping.read()) == [{"e": 1}, {"e": 3}]
    assert skipping.damaged_line_count == 1
    path.write_bytes(b'{"e":1}\n{"e":2}\n{"e":3}\n')
    assert list(waiting.read()) == [{"e": 2}, {"e": 3}]


@pytest.mark.parametrize("line", [b"", b"7", b"[]", b'{"e":', b"\xff\xfe", b'{"e":8},{"e":9}'])
def test_line_without_one_record_is_skipped_and_counted(tmp_path, line):
    path = tmp_path / "journal.jsonl"
    path.write_bytes(b'{"e":1}\n{"e":2}\n' + line + b'\n{"e":3}\n')
    journal = Journal(path)
    assert [record["e"] for record in journal.read()] == [1, 2, 3]
    assert journal.damaged_line_count == 1


def test_reader_spans_blocks_and_detects_truncation(tmp_path):
    journal = Journal(tmp_path / "journal.jsonl")
    expected = [{"e": index, "text": "x" * 1000} for index in range(1000)]
    journal.append(expected, durable=False)
    assert [next(journal.read()), next(journal.read()), *journal.read()] == expected
    assert not journal.is_truncated
    os.truncate(journal.path, 10)
    assert not list(journal.read())
    assert journal.is_truncated


def test_cache_file_is_built_again_only_after_damage(tmp_path):
    path, contents = tmp_path / "stage" / "table", iter(["first", "second"])
    for expected in ("first", "second"):
        for _ in range(2):
            build_cache_file(path, lambda target: target.write_text(next(contents)))
            assert path.read_text() == expected
        os.truncate(path, 2)
