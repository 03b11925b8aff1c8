"""Re-encoded and resized copies are found, and images that are only alike are kept."""

import numpy as np
from PIL import Image

from fsaug import data
from fsaug.data.duplicates import find_copies
from fsaug.data.scarce_dataset import assemble_dataset, load_dataset_info
from tests.data.dataset_writers import encode_image, make_noise, write_files

PHOTOS = [Image.fromarray(array).resize((128, 128)) for array in make_noise(0, 12, 5, 5, 3)]


def test_copies_in_class_directories_and_unlabelled_images_are_removed(tmp_path):
    originals = {f"{i % 2}/{i:02}.png": encode_image(photo) for i, photo in enumerate(PHOTOS[:10])}
    copies = {}
    for i, photo in enumerate(PHOTOS):
        copies[f"{i % 2}/{i:02}_export.jpg"] = encode_image(photo, "JPEG", quality=60)
        copies[f"{i % 2}/{i:02}_small.webp"] = encode_image(photo.resize((50, 50)), "WEBP")
    labelled_copies = dict(list(copies.items())[:20])
    expected, actual, unlabelled = (
        data.load(data.prepare(str(write_files(tmp_path / str(index), files))))
        for index, files in enumerate([originals, originals | labelled_copies, copies])
    )
    assert np.array_equal(actual.images, expected.images)
    directory = assemble_dataset(actual, unlabelled=unlabelled, has_backbone=True)
    assert load_dataset_info(directory).unlabelled == 2


def test_copies_in_arrays_are_marked_in_originals(tmp_path):
    blurred = [photo.resize((40, 40)).resize(photo.size) for photo in PHOTOS]
    np.savez(tmp_path / "set.npz", images=np.stack(PHOTOS + blurred), labels=np.arange(24) % 2)
    assert data.load(data.prepare(str(tmp_path / "set.npz"))).originals.tolist() == [*range(12)] * 2


def test_fixed_camera_images_and_handwriting_are_not_copies(real_data):
    scene = np.asarray(PHOTOS[0].resize((32, 32))).transpose(2, 0, 1) // 2
    frames = scene + make_noise(1, 50, 3, 32, 32) // 64
    assert find_copies(frames).tolist() == list(range(50))
    letters = data.load(data.prepare(str(real_data / "emnist"))).images
    assert np.array_equal(find_copies(letters), np.arange(len(letters)))
