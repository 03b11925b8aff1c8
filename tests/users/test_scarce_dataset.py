"""Data set assembly and validation in `fsaug augment`, before any job is submitted."""

import numpy as np
import pytest

import sweep
from fsaug import data
from fsaug.augment.study_builder import build_study
from fsaug.data.export import make_directory_names
from fsaug.data.folds import UNSCORED_FOLD, assign_folds
from fsaug.data.imageset import ImageSet
from fsaug.data.scarce_dataset import (
    PretrainingData,
    ScarceDatasetInfo,
    assemble_dataset,
    load_dataset_info,
)
from tests.data.dataset_writers import make_noise, write_files
from tests.users.digit_images import make_digit_class, make_digit_classes

VALID_COUNTS = {"a": 20, "b": 20, "c": 5}


def make_image_set(*counts, channels=1, seed=0):
    labels = np.repeat(np.arange(len(counts)), counts)
    images = make_noise(seed, len(labels), channels, 32, 32)
    return ImageSet(images, labels, list(map(str, range(len(counts)))), np.arange(len(labels)))


@pytest.mark.parametrize(
    ("counts", "options", "message"),
    [
        ({"a": 20, "b": 22}, {}, "no class is scarce.*--scarce-below 21"),
        ({"a": 5, "b": 5}, {}, "found: none. Give similar images with --source"),
        ({"a": 20, "b": 5}, {}, r"found: a \(20\)"),
        (VALID_COUNTS | {"d": 1}, {}, r"too few distinct images in d \(1\)"),
        (VALID_COUNTS, {"images": "missing"}, "no data at 'missing'"),
        (VALID_COUNTS, {"source": "missing"}, "no data at 'missing'"),
        (VALID_COUNTS, {"unlabelled": "missing"}, "unlabelled images at .*missing"),
        (VALID_COUNTS, {"unlabelled": "photos/c"}, "every unlabelled image duplicates"),
        (VALID_COUNTS, {"pretrained": "missing"}, "missing holds no run"),
        (VALID_COUNTS, {"pretrained": "x", "source": "y"}, "conflicts with --source"),
        (VALID_COUNTS, {"out": "photos/run"}, "is inside photos"),
        (VALID_COUNTS, {"overrides": ["seeds=[0,1]"]}, "adds no evidence"),
        (VALID_COUNTS, {"overrides": ["stages.split.params.folds=1"]}, "folds: give an integer"),
        (VALID_COUNTS, {"overrides": ["stages.supports.across.fold=[6]"]}, "there is no fold 6"),
        (VALID_COUNTS, {"overrides": ["stages.finetune.params.alpha=1"]}, "pass --unlabelled"),
        (VALID_COUNTS, {"overrides": ["stages.head.params.view=1"]}, "views"),
    ],
)
def test_invalid_arguments_are_rejected_before_run_is_created(
    tmp_path, monkeypatch, counts, options, message
):
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path / "photos", make_digit_classes(**counts))
    with pytest.raises(sweep.StudyError, match=message):
        sweep.run(build_study(**{"images": "photos", "backbone": "none"} | options)[0], "run")
    assert not (tmp_path / "run").exists()


def test_source_adds_pretraining_classes_without_duplicates(tmp_path):
    photos = write_files(tmp_path / "photos", make_digit_classes(a=5, b=4))
    source_files = (
        make_digit_class("a", 0, 30) | make_digit_class("x", 5, 30) | make_digit_class("y", 1, 4)
    )
    study, description = build_study(
        photos, source=write_files(tmp_path / "source.zip", source_files), backbone="none"
    )
    assert "Source images left out because they repeat another image: 9." in description
    joined = data.load(data.prepare(study.data))
    assert joined.class_names == ["a", "b", "a", "x"]
    assert np.bincount(joined.labels).tolist() == [5, 4, 25, 30]
    assert "finetune" in str(sweep.plan(study, tmp_path / "run"))


@pytest.mark.parametrize(
    ("counts", "scarce"),
    [((20, 20, 19), [2]), ((400, 80, 79, 5), [2, 3]), ((900, 100, 99), [2])],
)
def test_default_threshold_selects_scarce_classes(counts, scarce):
    assert load_dataset_info(assemble_dataset(make_image_set(*counts))).scarce == scarce


@pytest.mark.parametrize(("channels", "source_channels"), [(1, 3), (3, 1)])
def test_grey_and_colour_can_be_mixed(channels, source_channels):
    labelled, source = (
        make_image_set(3, 3, channels=channels),
        make_image_set(4, 4, channels=source_channels, seed=1),
    )
    assert data.load(assemble_dataset(labelled, source=source)).images.shape == (
        14,
        channels,
        32,
        32,
    )
    directory = assemble_dataset(
        labelled, pretraining=PretrainingData(source_channels, source.images)
    )
    assert data.load(directory).images.shape == (6, source_channels, 32, 32)


def test_pretraining_on_scarce_images_raises_and_unknown_data_adds_note():
    labelled = make_image_set(3, 3)
    with pytest.raises(ValueError, match="trained on every image of the scarce classes"):
        assemble_dataset(labelled, pretraining=PretrainingData(1, labelled.images))
    unchecked = load_dataset_info(assemble_dataset(labelled, pretraining=PretrainingData(1, None)))
    assert "could not be compared" in unchecked.format_summary()


@pytest.mark.parametrize("seed", range(20))
def test_every_fold_keeps_each_class_and_no_seen_image_is_scored(seed):
    rng = np.random.default_rng(seed)
    counts, fold_count = [*rng.integers(2, 20, 4), *rng.integers(20, 400, 2)], rng.integers(2, 8)
    labels = np.repeat(np.arange(6), counts)
    seen = rng.choice(len(labels), 30, replace=False).tolist()
    assigned = assign_folds(
        ScarceDatasetInfo(list("abcdef"), counts, 20, 0, 0, seen, []), labels, fold_count, rng
    )
    assert (assigned[seen] == UNSCORED_FOLD).all()
    assert (np.delete(assigned, seen)[np.delete(labels, seen) < 4] != UNSCORED_FOLD).all()
    assert np.ptp(np.bincount(assigned, minlength=fold_count + 1)[1:]) <= 1
    for fold in range(1, fold_count + 1):
        assert set(labels[assigned != fold]) == set(range(6))


def test_directory_names_are_valid_and_unique():
    names = ["A", "a", "a~2", "../up", "..", "", "NUL.x", "a\nb", "e\u0301", "é", "end. "]
    expected = ["A", "a~2", "a~2~2", "_up", "_", "_~2", "_NUL.x", "a_b", "é", "é~2", "end"]
    assert make_directory_names(names) == expected
    assert all(len(name.encode()) < 255 for name in make_directory_names(["語" * 300] * 2))
