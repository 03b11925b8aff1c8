import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from fsaug.data import cache, load, preparation, prepare
from fsaug.data.readers import class_directories
from tests.data.dataset_writers import encode_image, make_class_files, make_noise, write_files


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(preparation, "_TIMESTAMP_RESOLUTION_SECONDS", -1)
    return write_files(tmp_path / "pets", make_class_files())


def fail_if_called(monkeypatch, module, name):
    monkeypatch.setattr(module, name, lambda *_: pytest.fail(f"{name} was called"))


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


def test_copy_hits_content_key_and_second_call_hits_stamp(source, tmp_path, monkeypatch):
    first = prepare(str(source))
    fail_if_called(monkeypatch, class_directories, "decode_files")
    assert prepare(str(shutil.copytree(source, tmp_path / "copy"))) == first
    fail_if_called(monkeypatch, cache, "compute_content_key")
    assert prepare(str(source)) == first
    assert prepare(str(first)) == first


def test_edit_with_same_size_and_mtime_is_detected(source):
    first = prepare(str(source))
    file = source / "cat/0.png"
    old_status = file.stat()
    while file.stat().st_ctime_ns == old_status.st_ctime_ns:
        file.write_bytes(encode_image(make_noise(9, 32, 32, 3)))
        os.utime(file, ns=(old_status.st_atime_ns, old_status.st_mtime_ns))
    assert file.stat().st_size == old_status.st_size
    assert not np.array_equal(load(prepare(str(source))).images, load(first).images)


def test_recently_changed_source_gets_no_stamp(source, cache_directory, monkeypatch):
    monkeypatch.setattr(preparation, "_TIMESTAMP_RESOLUTION_SECONDS", 3600)
    prepare(str(source))
    assert not (cache_directory / "stamps").exists()


def test_source_changed_during_decoding_is_not_cached(source, cache_directory, monkeypatch):
    decode_files = class_directories.decode_files

    def decode_during_copy(files):
        write_files(source, {"cat/late.png": encode_image(make_noise(9, 8, 8))})
        return decode_files(files)

    monkeypatch.setattr(class_directories, "decode_files", decode_during_copy)
    with pytest.raises(OSError, match="changed while it was read"):
        prepare(str(source))
    assert not (cache_directory / "decoded").exists()


@pytest.mark.parametrize("name", ["images.npy", "labels.npy", "imageset.json"])
def test_corrupt_entry_fails_load_and_is_rebuilt_by_prepare(source, name):
    directory = prepare(str(source))
    original = read_files(directory)
    (directory / name).write_bytes(original[name][:-5])
    with pytest.raises(ValueError, match="Decode it again"):
        load(directory)
    assert read_files(prepare(str(source))) == original


def test_other_format_version_is_rejected(source):
    directory = prepare(str(source))
    (directory / "imageset.json").write_text('{"format": 99}')
    with pytest.raises(ValueError, match="it has format 99"):
        load(directory)


WRITER_SCRIPT = """
import os, signal, sys
from fsaug.data import prepare

remaining_count, fsync = int(sys.argv[2]), os.fsync
def wait_or_kill(descriptor):
    global remaining_count
    remaining_count -= 1
    if remaining_count == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    print(flush=True)
    sys.stdin.readline()
    fsync(descriptor)
os.fsync = wait_or_kill
print(prepare(sys.argv[1]))
"""


def start_writer(source, kill_at_fsync=0):
    command = [sys.executable, "-c", WRITER_SCRIPT, str(source), str(kill_at_fsync)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


@pytest.fixture
def expected(source, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("FSAUG_CACHE", str(tmp_path / "reference-cache"))
        return read_files(prepare(str(source)))


@pytest.mark.parametrize("kill_at_fsync", range(1, 6))
def test_prepare_recovers_from_writer_killed_at_any_file(source, expected, kill_at_fsync):
    process = start_writer(source, kill_at_fsync)
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    assert read_files(prepare(str(source))) == expected


def test_concurrent_writers_store_same_entry(source, expected):
    writers = [start_writer(source) for _ in range(3)]
    for process in writers:
        process.stdout.readline()  # each is now blocked in the fsync of its first file
    for process in writers:
        process.stdin.write("\n" * 9)
        process.stdin.flush()
    results = {process.communicate()[0].strip() for process in writers}
    directory = prepare(str(source))
    assert results == {str(directory)}
    assert read_files(directory) == expected


def test_only_stale_temporary_directories_are_removed(source, cache_directory):
    write_files(cache_directory / "unfinished", {"old/images.npy": b"", "new/images.npy": b""})
    os.utime(cache_directory / "unfinished/old", (0, 0))
    prepare(str(source))
    assert [directory.name for directory in (cache_directory / "unfinished").iterdir()] == ["new"]


def test_unwritable_cache_error_names_environment_variable(source, monkeypatch):
    monkeypatch.setenv("FSAUG_CACHE", str(source / "cat/0.png/cache"))
    with pytest.raises(OSError, match="Set FSAUG_CACHE"):
        prepare(str(source))


def test_missing_source_error_suggests_dataset_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"no data at 'CIFAR-100'.*Did you mean cifar100"):
        prepare("CIFAR-100")
    with pytest.raises(FileNotFoundError, match="no data at ''"):
        prepare("")


def test_prepare_does_not_import_torch(source):
    code = "import sys, fsaug.data as d; d.prepare(sys.argv[1]); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, source], check=False).returncode == 0
