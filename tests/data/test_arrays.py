import h5py
import numpy as np
import pytest

from fsaug.data import load, prepare
from tests.data.dataset_writers import make_noise

IMAGES = make_noise(0, 4, 3, 32, 32)
LABELS = np.array([10, 2, 10, 2])


def write_arrays(path, **arrays):
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return path


def load_source(path, **arrays):
    return load(prepare(str(write_arrays(path, **arrays) if arrays else path)))


@pytest.fixture(params=["set.npz", "set.h5"])
def path(request, tmp_path):
    return tmp_path / request.param


@pytest.mark.parametrize(
    "images",
    [
        IMAGES,
        IMAGES.transpose(0, 2, 3, 1),
        IMAGES / 255,
        (IMAGES / 127.5 - 1).astype(np.float32),
        IMAGES.astype(float),
        IMAGES.astype(np.int64),
        IMAGES.astype(np.uint16),
        IMAGES.astype(np.uint16) * 257,
        np.concatenate([IMAGES, np.full_like(IMAGES[:, :1], 255)], axis=1),
    ],
)
def test_array_layouts_and_value_ranges_decode_to_same_pixels(path, images):
    data = load_source(path, images=images, labels=LABELS)
    np.testing.assert_array_equal(data.images, IMAGES)
    assert (data.labels.tolist(), data.class_names) == ([1, 0, 1, 0], ["2", "10"])


def test_parts_are_pooled_train_first(path):
    grey = IMAGES[:, 0]
    data = load_source(path, x_test=grey[3:], y_test=[[1.0]], x_train=grey[:3], y_train=[0, 1, 0])
    np.testing.assert_array_equal(data.images[:, 0], grey)
    assert data.labels.tolist() == [0, 1, 0, 1]


def test_class_names_come_from_names_array_or_string_labels(path):
    named = load_source(path, images=IMAGES, labels=[2, 0, 0, 2], class_names=["é", "unused", "b"])
    assert (named.labels.tolist(), named.class_names) == ([1, 0, 0, 1], ["é", "b"])
    text = load_source(path, images=IMAGES, labels=np.char.encode(["é", "b", "b", "é"], "utf-8"))
    assert (text.labels.tolist(), text.class_names) == ([1, 0, 0, 1], ["b", "é"])


def test_duplicate_rows_are_kept_and_marked_in_originals(path):
    assert load_source(path, images=IMAGES[[0, 1, 0, 1]], labels=LABELS).originals.tolist() == [
        0,
        1,
        0,
        1,
    ]


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"labels": None, "targets": LABELS}, "it holds images, targets. Name the arrays"),
        ({"labels": np.eye(4)}, r"labels: has shape \(4, 4\). Give one label for each of 4"),
        ({"labels": LABELS / 4}, "labels: must be integers or strings"),
        ({"class_names": ["a", "b", "c"]}, "class_names: label 10 is not among the 3"),
        ({"images": IMAGES.reshape(4, -1)}, r"images: has shape \(4, 3072\)"),
        ({"images": IMAGES[:0]}, "images: has shape"),
        ({"images": IMAGES / 64 - 2}, "images: pixel values run from -2 to 1.98"),
        ({"images": IMAGES / 90}, "images: pixel values run from 0 to 2.83"),
        ({"images": IMAGES * np.nan}, "images: pixel values run from nan"),
    ],
)
def test_invalid_array_error_names_file_and_key(path, overrides, expected_message):
    arrays = {"images": IMAGES, "labels": LABELS} | overrides
    with pytest.raises(ValueError, match=f"{path.name}: {expected_message}"):
        load_source(path, **{key: value for key, value in arrays.items() if value is not None})


def test_truncated_file_raises(path):
    path.write_bytes(write_arrays(path, images=IMAGES, labels=LABELS).read_bytes()[:9000])
    with pytest.raises(ValueError, match=f"{path.name}: truncated"):
        load_source(path)


def test_corrupt_header_raises(path):
    content = write_arrays(path, images=IMAGES, labels=LABELS).read_bytes()
    if path.suffix == ".npz":
        path.write_bytes(content.replace(b"32), }", b"32(, }"))
    else:  # more rows than the dataset's maximum shape
        shape = np.array(IMAGES.shape, "<u8")
        path.write_bytes(content.replace(shape.tobytes(), (shape + 1).tobytes(), 1))
    with pytest.raises(ValueError, match=f"{path.name}: truncated, damaged"):
        load_source(path)


def test_pickled_objects_are_rejected(tmp_path):
    with pytest.raises(ValueError, match="labels: holds pickled Python objects"):
        load_source(tmp_path / "set.npz", images=IMAGES, labels=LABELS.astype(object))


def test_oversized_array_is_rejected_from_its_header(tmp_path):
    with h5py.File(write_arrays(tmp_path / "set.h5", labels=LABELS), "a") as file:
        file.create_dataset("images", (10**5, 3, 1024, 1024), np.uint8, chunks=True)
    with pytest.raises(ValueError, match=r"images: 293\.0 GiB is over the limit of 4 GiB"):
        load_source(tmp_path / "set.h5")


def test_external_hdf5_link_is_rejected(tmp_path):
    link = h5py.ExternalLink(str(write_arrays(tmp_path / "other.h5", images=IMAGES)), "images")
    with pytest.raises(ValueError, match="images: is a group or a link"):
        load_source(tmp_path / "set.h5", images=link, labels=LABELS)
