import gzip
import os
import pickle
import struct

import numpy as np
import pytest

from fsaug.data import load, prepare
from tests.data import dataset_writers
from tests.data.dataset_writers import encode_idx, make_noise, write_files


def load_source(path):
    return load(prepare(str(path)))


def is_upright_l(image):
    """Return whether the bright pixels are mainly on the left and at the bottom, as in an L."""
    intensity = image.astype(float)
    return (
        intensity[:, :16].sum() > 2 * intensity[:, 16:].sum()
        and intensity[16:].sum() > 1.3 * intensity[:16].sum()
    )


@pytest.mark.parametrize("layout", ["archive", "directory with archive", "unpacked", "torchvision"])
def test_emnist_is_balanced_pooled_train_first_and_upright(tmp_path, layout):
    files = dataset_writers.make_emnist_files()
    if layout != "unpacked":
        write_files(tmp_path / "gzip.zip", files)
    if layout == "unpacked":
        write_files(tmp_path, files)
    if layout == "torchvision":
        write_files(tmp_path, {n[5:-3]: gzip.decompress(c) for n, c in files.items() if ".gz" in n})
    data = load_source(tmp_path / "gzip.zip" if layout == "archive" else tmp_path)
    assert data.images.shape == (5, 1, 32, 32)
    assert [data.class_names[label] for label in data.labels] == list("L0AA0")
    assert is_upright_l(data.images[0, 0])
    assert not is_upright_l(data.images[0, 0].T)


def test_mnist_is_not_transposed(tmp_path):
    files = {
        "t10k-images.idx3-ubyte": encode_idx(make_noise(0, 1, 28, 28)),
        "t10k-labels.idx1-ubyte": encode_idx([3]),
        "train-images.idx3-ubyte": encode_idx([dataset_writers.draw_letter_l()]),
        "train-labels.idx1-ubyte": encode_idx([7]),
    }
    data = load_source(write_files(tmp_path, files))
    assert [data.class_names[label] for label in data.labels] == ["7", "3"]
    assert is_upright_l(data.images[0, 0])


def test_mnist_beside_fashion_mnist_is_rejected(tmp_path):
    pair = {
        "train-images-idx3-ubyte": encode_idx(make_noise(0, 2, 8, 8)),
        "train-labels-idx1-ubyte": encode_idx([0, 1]),
    }
    write_files(tmp_path / "MNIST", pair)
    write_files(tmp_path / "FashionMNIST", pair)
    with pytest.raises(ValueError, match=r"several IDX data sets here \(FashionMNIST, MNIST\)"):
        load_source(tmp_path)


def test_real_emnist_is_upright_and_named_with_or_without_its_mapping(real_data, tmp_path):
    data = load_source(real_data / "emnist")
    assert data.images.shape == (18800, 1, 32, 32)
    for letter in "bh":  # the stem is on the left and the bowl below; transposing swaps that
        intensity = data.images[data.labels == data.class_names.index(letter), 0].mean(0)
        assert intensity[16:, :16].sum() > 2 * intensity[:16, 16:].sum()
    for file in (real_data / "emnist").glob("*.gz"):
        (tmp_path / file.name).symlink_to(file)
    assert load_source(tmp_path).class_names == data.class_names


MAPPING = "gzip/emnist-balanced-mapping.txt"
IMAGES = "gzip/emnist-balanced-train-images-idx3-ubyte.gz"
LABELS = "gzip/emnist-balanced-train-labels-idx1-ubyte.gz"


def test_mapping_with_bom_and_crlf_is_read(tmp_path):
    mapping = b"\xef\xbb\xbf0 48\r\n\r\n 10\t65 \r\n21  76"
    assert load_source(
        write_files(tmp_path, {**dataset_writers.make_emnist_files(), MAPPING: mapping})
    ).class_names == list("0AL")


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        (MAPPING, b"0 48\n10 A\n", r"mapping.txt: line 2 is '10 A'"),
        (MAPPING, b"0 48\n0 49\n", r"mapping.txt: line 2 .* unique label"),
        (MAPPING, b"0 48\n10 65\n", r"mapping.txt: label 21 is not among"),
        (MAPPING, "0 48".encode("utf-16"), r"mapping.txt: not UTF-8"),
        (
            IMAGES,
            dataset_writers.make_emnist_files()[IMAGES][:-30],
            r"images-idx3-ubyte.gz: truncated.*--data",
        ),
        (IMAGES, gzip.compress(encode_idx(make_noise(0, 3, 28, 28))[:-1]), "header declares"),
        (IMAGES, gzip.compress(b"<html>Not found</html>"), "not an IDX file"),
        (IMAGES, gzip.compress(struct.pack(">4I", 0x803, 9, 2**16, 2**16)), "limit of 4 GiB"),
        (LABELS, gzip.compress(encode_idx([0, 10])), "has 3 images but .* has 2 labels"),
        (LABELS, None, "its labels file is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_idx_error_names_file_and_cause(tmp_path, name, content, expected_message):
    files = {n: c for n, c in {**dataset_writers.make_emnist_files(), name: content}.items() if c}
    with pytest.raises(ValueError, match=expected_message):
        load_source(write_files(tmp_path, files))


def test_incomplete_dataset_is_reported(tmp_path, caplog):
    load_source(
        write_files(
            tmp_path / "a",
            {n: c for n, c in dataset_writers.make_emnist_files().items() if "test" not in n},
        )
    )
    assert "only the train files" in caplog.text
    files = dataset_writers.make_omniglot_files("images_background")
    files["images_background/mine/1.png"] = files.popitem()[1]
    data = load_source(write_files(tmp_path / "b", files) / "images_background")
    assert data.class_names == ["Latin/character01", "Latin/character02"]
    assert "one is absent" in caplog.text
    assert "mine/1.png: left out" in caplog.text
    assert "Latin/character01 has 19 of its 20 drawings" in caplog.text


@pytest.mark.parametrize("suffixes", [[".zip"], [""], [".zip", ""]])
def test_omniglot_has_background_first_and_torchvisions_pixels(tmp_path, suffixes):
    from PIL import Image
    from torchvision.transforms import Resize

    for part in ("images_evaluation", "images_background"):
        for suffix in suffixes:
            write_files(
                tmp_path / "set" / (part + suffix if suffix else ""),
                dataset_writers.make_omniglot_files(part),
            )
    data = load_source(tmp_path / "set")
    assert data.class_names == [f"{a}/character0{c}" for a in ("Latin", "Angelic") for c in (1, 2)]
    assert data.labels.tolist() == np.repeat(range(4), 20).tolist()
    extracted = write_files(
        tmp_path / "extracted", dataset_writers.make_omniglot_files("images_background")
    )
    with Image.open(extracted / "images_background/Latin/character02/0002_03.png") as drawing:
        np.testing.assert_array_equal(data.images[22, 0], Resize(32)(drawing.convert("L")))


def test_corrupt_omniglot_drawing_raises(tmp_path):
    files = dataset_writers.make_omniglot_files("images_background")
    files["images_background/Latin/character01/0001_07.png"] = b""
    with pytest.raises(ValueError, match=r"0001_07\.png: corrupt"):
        load_source(write_files(tmp_path, files))


def test_real_omniglot_has_expected_classes_and_one_duplicate(real_data):
    data = load_source(real_data / "omniglot")
    assert data.images.shape == (32460, 1, 32, 32)
    assert np.bincount(data.labels).tolist() == [20] * 1623
    assert data.class_names[963:965] == ["Tifinagh/character55", "Angelic/character01"]
    assert np.flatnonzero(data.originals != np.arange(32460)).tolist() == [4818]


@pytest.mark.filterwarnings("ignore:.*(numpy.core|align)")
@pytest.mark.parametrize("layout", ["python", "binary"])
@pytest.mark.parametrize("is_packed", [True, False])
def test_cifar_matches_torchvision(tmp_path, monkeypatch, layout, is_packed):
    from torchvision.datasets import cifar

    monkeypatch.setattr(cifar, "check_integrity", lambda *_: True)
    root = write_files(tmp_path / "torchvision", dataset_writers.make_cifar_python_files())
    train, test = cifar.CIFAR100(root, train=True), cifar.CIFAR100(root, train=False)

    files = (
        dataset_writers.make_cifar_python_files()
        if layout == "python"
        else dataset_writers.make_cifar_binary_files()
    )
    data = load_source(
        write_files(tmp_path / ("any-name.tar.gz" if is_packed else "unpacked"), files)
    )
    expected = np.concatenate([train.data, test.data]).transpose(0, 3, 1, 2)
    np.testing.assert_array_equal(data.images, expected)
    assert data.labels.tolist() == train.targets + test.targets
    assert data.class_names == train.classes


def test_cifar_repickled_by_python_3_is_read(tmp_path):
    images, labels = dataset_writers.make_cifar_parts()["train"]
    repickled = pickle.dumps(
        {b"data": np.asfortranarray(images), b"fine_labels": labels}, protocol=4
    )
    data = load_source(
        write_files(
            tmp_path,
            {**dataset_writers.make_cifar_python_files(), "cifar-100-python/train": repickled},
        )
    )
    np.testing.assert_array_equal(data.images[:4].reshape(4, -1), images)


@pytest.mark.parametrize("protocol", [0, 2, 4])
def test_code_in_cifar_pickle_is_rejected_and_not_executed(tmp_path, protocol):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    files = dataset_writers.make_cifar_python_files()
    files["cifar-100-python/train"] = pickle.dumps({"data": DirectoryCreator()}, protocol)
    with pytest.raises(ValueError, match=r"train: .*not plain data"):
        load_source(write_files(tmp_path / "set", files))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "files",
    [dataset_writers.make_cifar_python_files(), dataset_writers.make_cifar_binary_files()],
    ids="ab",
)
def test_truncated_or_missing_cifar_file_is_named_in_error(tmp_path, files):
    train = next(name for name in files if "train" in name)
    with pytest.raises(ValueError, match=f"{train}: truncated"):
        load_source(write_files(tmp_path / "cut", {**files, train: files[train][:-100]}))
    with pytest.raises(ValueError, match=r"'train.*' is missing"):
        load_source(write_files(tmp_path / "short", {n: c for n, c in files.items() if n != train}))


def test_real_cifar_subset_has_expected_classes_and_channel_order(real_data):
    data = load_source(real_data / "cifar100_100x60.tar.gz")
    assert data.images.shape == (5999, 3, 32, 32)  # one goldfish is in it twice
    assert np.bincount(data.labels).tolist() == [60, 59] + [60] * 98
    red, _, blue = data.images[data.labels == data.class_names.index("orange")].mean((0, 2, 3))
    assert red > 2 * blue


def test_directory_with_several_datasets_is_rejected(real_data):
    with pytest.raises(ValueError, match="several data sets"):
        load_source(real_data)


def test_digits_are_scaled_to_full_uint8_range():
    data = load_source("digits")
    assert data.images.shape == (1797, 1, 32, 32)
    assert (data.images.min(), data.images.max()) == (0, 255)
    assert data.class_names == list("0123456789")
