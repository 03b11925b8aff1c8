"""Splits, label tables, and the spellings of class names."""

import unicodedata
import zipfile

import numpy as np
import pytest

from fsaug.data import load, prepare
from fsaug.data.preparation import prepare_with_diagnostics
from tests.data.dataset_writers import encode_image, make_noise, write_files

CLASSES = ("cat", "dog")


def write_layout(directory, patterns, tables=None):
    """Write two images of each class for each of `patterns`, and the CSV files `tables`."""
    names = sorted({p.format(c=c, i=i) for p in patterns for c in CLASSES for i in range(2)})
    files = {f"{n}.png": encode_image(make_noise(seed, 32, 32)) for seed, n in enumerate(names)}
    return write_files(directory, files | {n: t.encode() for n, t in (tables or {}).items()})


def read_classes(source):
    """Return the image count of each class, and the problems as one string."""
    directory, diagnostics = prepare_with_diagnostics(str(source))
    images = load(directory)
    counts = dict(zip(images.class_names, np.bincount(images.labels).tolist(), strict=True))
    return counts, "\n".join(diagnostics.problems)


@pytest.mark.parametrize(
    ("patterns", "count", "problem"),
    [
        (["training_set/{c}/{i}", "test_set/{c}/{i}"], 4, ""),
        (["TrainImages/{c}/{i}", "Val 2019/{c}/{i}"], 4, ""),
        (["x/seg_train/seg_train/{c}/{i}", "x/seg_test/seg_test/{c}/{i}"], 4, ""),
        (["train/images/{c}/{i}", "test/{c}/{i}", "extra/{c}/{i}"], 6, ""),
        (["{c}/train/{i}", "{c}/test/{i}"], 4, ""),
        (["train/{c}/{i}", "test/images/{c}{i}"], 2, "test/images/: 4 images left out"),
        (["train/{c}/{i}", "test/{c}{i}"], 2, "test/: 4 images left out"),
        (["train/{c}/{i}", "test/{c}/{i}", "figures/{c}{i}"], 4, "figures/: 4 images left out"),
    ],
)
def test_splits_are_pooled_and_never_become_classes(tmp_path, patterns, count, problem):
    counts, problems = read_classes(write_layout(tmp_path, patterns))
    assert counts == dict.fromkeys(CLASSES, count)
    assert problem in problems
    assert bool(problem) == bool(problems)


def test_class_named_train_stays_a_class(tmp_path):
    assert read_classes(write_layout(tmp_path, ["train/{i}", "{c}/{i}"]))[0]["train"] == 2


def test_ambiguous_layouts_are_named(tmp_path):
    with pytest.raises(ValueError, match=r"CSV file of file names.*test/: 4 images left out"):
        read_classes(write_layout(tmp_path / "a", ["train/{c}{i}", "test/{c}{i}"]))
    _, problems = read_classes(write_layout(tmp_path / "b", ["2020/{c}/{i}", "2021/{c}/{i}"]))
    assert "all have the subdirectories cat and dog" in problems
    table = {"labels.csv": "cat0,cat\ndog0,dog\n"}
    _, problems = read_classes(write_layout(tmp_path / "c", ["part{i}/{c}{i}"], table))
    assert "labels.csv gives several labels to the images of part0" in problems


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("id,label\n", "{c}{i}.png,{c}\n"),
        ("", "{c}{i},{c}\n"),
        ("\ufeffBirds, 2024\r\n\r\nNo.;Class Name;File;\r\n", '{i};"{c} ";train\\{c}{i}.png;\r\n'),
        ("image\tspecies\n", "./train/{c}{i}.png\t{c}\n\t\n"),
    ],
)
def test_table_labels_the_images_of_its_split(tmp_path, header, row):
    tables = {
        "train.csv": header + "".join(row.format(c=c, i=i) for c in CLASSES for i in range(2)),
        "test.csv": "id\ncat0.png\n",
        "sample_submission.csv": "id,label\ntest/cat0.png,dog\n",
    }
    source = write_layout(tmp_path / "table", ["train/{c}{i}", "test/{c}{i}"], tables)
    assert read_classes(source) == (
        {"cat": 2, "dog": 2},
        "test/: 4 images left out (no table gives a label)",
    )
    assert np.array_equal(load(prepare(str(source))).images[2, 0], make_noise(6, 32, 32))


def test_only_other_column_is_read_as_class_with_problem(tmp_path):
    source = write_layout(tmp_path, ["{c}{i}"], {"y.csv": "id,age\ncat0,1\ndog0,2\n"})
    counts, problems = read_classes(source)
    assert counts == {"1": 1, "2": 1}
    assert "the column 'age' is read as the class" in problems


def test_edited_table_is_read_again_and_missing_files_are_named(tmp_path):
    source = write_layout(tmp_path, ["{c}{i}"], {"y.csv": "cat0,a\ncat1,a\ndog0,b\ndog1,b\nx,b\n"})
    assert read_classes(source)[1] == "y.csv: rows that name no image file: 1 (first: line 5: x)"
    (source / "y.csv").write_text("cat0,a\ncat1,b\ndog0,b\ndog1,b\nx,b\n")
    assert read_classes(source)[0] == {"a": 1, "b": 3}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("id,cat,dog\ntrain/cat0,1,0\n", "any of the columns 'cat', 'dog' may hold the class"),
        ("id,label\ncat0,cat\n", "line 2: the file may be test/cat0.png or train/cat0.png"),
        ("train/cat0,cat\ntrain/cat0,dog\n", "line 2: train/cat0.png is 'dog', but 'cat' in"),
        ("id,label\ntrain/cat0,cat, grey\n", "line 2: more cells than the header has"),
    ],
)
def test_ambiguous_table_raises(tmp_path, table, message):
    with pytest.raises(ValueError, match=f"labels.csv: {message}"):
        read_classes(write_layout(tmp_path, ["train/{c}{i}", "test/{c}{i}"], {"labels.csv": table}))


def test_class_names_merge_unless_one_directory_has_both_cases(tmp_path):
    names = ["train/Cat", "test/cat", "train/dog", "test/dog ", "train/A", "train/a", "test/a"]
    source = write_layout(tmp_path / "a", [f"{name}/{{i}}" for name in names])
    assert read_classes(source) == ({"A": 2, "Cat": 4, "a": 4, "dog": 4}, "")
    counts, problems = read_classes(write_layout(tmp_path / "b", ["{c}/{i}", "CAT/{i}"]))
    assert list(counts) == ["CAT", "cat", "dog"]
    assert "CAT and cat differ only in case" in problems


@pytest.mark.parametrize(("encoding", "form"), [("utf-8", "NFD"), ("cp437", "NFC")])
def test_zip_names_without_utf8_flag_are_decoded(tmp_path, encoding, form):
    class UnflaggedInfo(zipfile.ZipInfo):
        def _encodeFilenameFlags(self):  # fixed name
            return unicodedata.normalize(form, self.filename).encode(encoding), 0

    with zipfile.ZipFile(tmp_path / "birds.zip", "w") as archive:
        for seed, name in enumerate(["Möwe", "épervier"]):
            archive.writestr(UnflaggedInfo(f"{name}/0.png"), encode_image(make_noise(seed, 9, 9)))
    assert list(read_classes(tmp_path / "birds.zip")[0]) == ["Möwe", "épervier"]
