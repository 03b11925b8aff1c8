import pytest

from fsaug.data.staging import stage_files
from tests.data.dataset_writers import write_files

OLD_FILES = {"images/a/0.png": b"old", "report.json": b"old", "notes.txt": b"old"}


def read_tree(root):
    return {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}


def test_staged_entries_replace_files_and_directories_of_same_name(tmp_path):
    new_files = {"images/b/0.png": b"new", "report.json": b"new"}
    with stage_files(write_files(tmp_path, OLD_FILES), tmp_path) as staging_directory:
        write_files(staging_directory, new_files)
    assert read_tree(tmp_path) == new_files | {"notes.txt": b"old"}


def test_error_in_block_leaves_output_directory_unchanged(tmp_path):
    write_files(tmp_path, OLD_FILES)
    with pytest.raises(RuntimeError), stage_files(tmp_path, tmp_path) as staging_directory:
        write_files(staging_directory, {"report.json": b"new"})
        raise RuntimeError
    assert read_tree(tmp_path) == OLD_FILES
