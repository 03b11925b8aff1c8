"""Write small data sets in the official formats, sharing no code with the readers."""

import gzip
import io
import struct
import tarfile
import zipfile

import numpy as np
from PIL import Image

CIFAR_NAMES = ["apple", "aquarium_fish", "baby"]


def make_noise(seed, *shape):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def encode_image(image, image_format="PNG", **options):
    file = io.BytesIO()
    pil_image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    pil_image.save(file, image_format, **options)
    return file.getvalue()


def write_files(path, files):
    """Write {name: bytes} as a zip, a tar or a directory, by the path's suffix."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    elif ".tar" in path.suffixes:
        with tarfile.open(path, "w:" + path.name.partition(".tar")[2].lstrip(".")) as archive:
            for name, content in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    else:
        for name, content in files.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_bytes(content)
    return path


def make_class_files(seed=0):
    return {
        f"{name}/{i}.png": encode_image(make_noise([seed, c, i], 32, 32, 3))
        for c, name in enumerate(["cat", "dog"])
        for i in range(3)
    }


def encode_idx(array):
    array = np.asarray(array, np.uint8)
    return struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def draw_letter_l():
    """Return a 28×28 L: a vertical stroke on the left and a horizontal one at the bottom."""
    image = np.zeros((28, 28), np.uint8)
    image[3:25, 5:9] = image[21:25, 5:20] = 255
    return image


def make_emnist_files():
    """Return gzip.zip's files. Balanced has labels 21 (an L), 0, 10 in train and 10, 0 in test."""
    files = {}
    for split in ("balanced", "byclass", "digits"):
        for part, labels in (("test", [10, 0]), ("train", [21, 0, 10])):
            images = make_noise([len(split), len(part)], len(labels), 28, 28)
            if (split, part) == ("balanced", "train"):
                images[0] = draw_letter_l().T
            stem = f"gzip/emnist-{split}-{part}"
            files[f"{stem}-images-idx3-ubyte.gz"] = gzip.compress(encode_idx(images))
            files[f"{stem}-labels-idx1-ubyte.gz"] = gzip.compress(encode_idx(labels))
        mapping = b"0 48\n10 65\n21 76\n" if split == "balanced" else b"0 63\n"
        files[f"gzip/emnist-{split}-mapping.txt"] = mapping
    return files


def make_omniglot_files(part):
    """Return two characters of one alphabet. Evaluation's alphabet sorts before background's."""
    alphabet = {"images_background": "Latin", "images_evaluation": "Angelic"}[part]
    return {
        f"{part}/{alphabet}/character{c:02}/{c:04}_{i:02}.png": encode_image(
            make_noise([len(alphabet), c, i], 105, 105) > 100
        )
        for c in (2, 1)
        for i in range(20, 0, -1)
    }


def make_cifar_parts():
    return {
        "test": (make_noise(1, 2, 3072), [1, 0]),
        "train": (make_noise(2, 4, 3072), [2, 0, 1, 2]),
    }


def make_cifar_binary_files():
    files = {"cifar-100-binary/fine_label_names.txt": "\n".join([*CIFAR_NAMES, "", ""]).encode()}
    for part, (images, labels) in make_cifar_parts().items():
        records = (bytes([19, y]) + x.tobytes() for x, y in zip(images, labels, strict=True))
        files[f"cifar-100-binary/{part}.bin"] = b"".join(records)
    return files


def make_cifar_python_files():
    meta = {"fine_label_names": CIFAR_NAMES, "coarse_label_names": ["fish"]}
    contents = {"meta": meta}
    for part, (images, labels) in make_cifar_parts().items():
        contents[part] = {
            "filenames": ["a.png"] * len(labels),
            "batch_label": f"{part}ing batch 1 of 1",
            "fine_labels": labels,
            "coarse_labels": [19] * len(labels),
            "data": images,
        }
    files = {
        f"cifar-100-python/{k}": b"\x80\x02" + _pickle_as_python2(v) + b"."
        for k, v in contents.items()
    }
    return {"cifar-100-python/file.txt~": b"", **files}


def _pickle_as_python2(value):
    """Return the opcodes of Python 2's pickle of `value`: Python 3 cannot write its `str`."""
    if isinstance(value, dict):
        return (
            b"}q\x01("
            + b"".join(_pickle_as_python2(k) + _pickle_as_python2(v) for k, v in value.items())
            + b"u"
        )
    if isinstance(value, list):
        return b"](" + b"".join(map(_pickle_as_python2, value)) + b"e"
    if isinstance(value, str):
        return b"U" + bytes([len(value)]) + value.encode()
    if isinstance(value, int):
        return b"K" + bytes([value])
    return b"".join(
        [
            b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01",
            struct.pack("<cHcH", b"M", value.shape[0], b"M", value.shape[1]),
            b"\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R",
            b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89",
            struct.pack("<cI", b"T", value.size) + value.tobytes() + b"tb",
        ]
    )
