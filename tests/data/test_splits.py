import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fsaug.data import split_classes, supports

LABELS = np.random.default_rng(0).permutation(np.repeat(range(12), range(10, 22)))


@pytest.mark.parametrize("seed", range(3))
def test_split_matches_authors_algorithm(seed):
    classes = list(range(12))
    np.random.RandomState(seed).shuffle(classes)
    expected = {"valid": [], "test": [], "supports": []}
    for target in sorted(classes[-4:]):
        rows = [index for index, label in enumerate(LABELS) if label == target]
        np.random.RandomState(target).shuffle(rows)
        expected["supports"] += rows[:5]
        expected["valid"] += rows[: int(0.8 * len(rows))]
        expected["test"] += rows[int(0.8 * len(rows)) :]

    split = split_classes(LABELS, seed, 4)
    assert split.source_classes.tolist() == sorted(classes[:-4])
    assert split.target_classes.tolist() == sorted(classes[-4:])
    assert split.source.tolist() == [i for i, label in enumerate(LABELS) if label in classes[:-4]]
    assert split.valid.tolist() == expected["valid"]
    assert split.test.tolist() == expected["test"]
    assert supports(LABELS, split, 5, None).tolist() == expected["supports"]


def test_support_seed_selects_nested_subsets_of_validation():
    split = split_classes(LABELS, 0, 4)
    resampled = supports(LABELS, split, 5, 1)
    assert LABELS[resampled].tolist() == np.repeat(split.target_classes, 5).tolist()
    assert set(supports(LABELS, split, 2, 1)) < set(resampled) < set(split.valid)
    assert set(resampled) not in [set(supports(LABELS, split, 5, other)) for other in (None, 0, 2)]


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.integers(0, 10**6), st.integers(1, 11), st.integers(1, 2000))
def test_deduplication_keeps_one_copy_in_its_original_subset(seed, n_targets, distinct_count):
    pixels = np.random.default_rng(seed).integers(distinct_count, size=len(LABELS))
    originals = np.array([pixels.tolist().index(value) for value in pixels])
    reference = split_classes(LABELS, seed, n_targets)
    split = split_classes(LABELS, seed, n_targets, originals)
    kept = np.concatenate([split.source, split.valid, split.test])
    assert sorted(pixels[kept]) == sorted(set(pixels))
    for subset in ("source", "valid", "test"):
        assert getattr(split, subset).tolist() == [
            i for i in getattr(reference, subset) if i in kept
        ]

    pixels[reference.test] = -1 - reference.test  # other test images must change no other subset
    other = split_classes(LABELS, seed, n_targets, pixels)
    assert other.valid.tolist() == split.valid.tolist()
    assert other.source.tolist() == split.source.tolist()


@pytest.mark.parametrize("n_targets", [0, -1, 12])
def test_target_count_out_of_range_raises(n_targets):
    with pytest.raises(ValueError, match="choose 1 to 11"):
        split_classes(LABELS, 0, n_targets)


def test_k_out_of_range_raises():
    labels = np.repeat(range(3), 20)
    split = split_classes(labels, 0, 2)
    assert len(supports(labels, split, 16, None)) == 32
    with pytest.raises(ValueError, match=r"k = 17 is impossible.*at most 16"):
        supports(labels, split, 17, None)
    with pytest.raises(ValueError, match="at least 1"):
        supports(labels, split, 0, None)


def test_target_class_with_one_image_raises():
    with pytest.raises(ValueError, match="has one image"):
        split_classes(np.arange(3), 0, 1)
