"""Images of more than 8 bits or with extra channels keep their contrast and their content."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile

from fsaug.data import load, prepare
from fsaug.data.preparation import prepare_unlabelled, prepare_with_diagnostics
from tests.data.dataset_writers import encode_image, make_noise, write_files

LEVELS = make_noise(0, 4, 32, 32, 3)
"""Four colour images that each span 0 to 255."""
GREY = LEVELS[..., 0]


def encode_tiff(values, **options):
    options.setdefault("photometric", "rgb" if values.ndim == 3 else "minisblack")
    tifffile.imwrite(stream := io.BytesIO(), values, **options)
    return stream.getvalue()


def decode_files(directory, contents):
    """Return the N×H×W×C pixels of four files, and the problems. Suffixes do not pick decoders."""
    files = {f"{'ab'[index // 2]}/{index}.tif": content for index, content in enumerate(contents)}
    decoded, diagnostics = prepare_with_diagnostics(str(write_files(directory, files)))
    return load(decoded).images.transpose(0, 2, 3, 1).squeeze().astype(int), diagnostics.problems


def scale_levels(levels, low, high, dtype):
    values = low + levels / 255 * (high - low)
    return (values if np.dtype(dtype).kind == "f" else values.round()).astype(dtype)


@pytest.mark.parametrize("levels", [GREY, LEVELS], ids=["grey", "colour"])
@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (0, 1023, "u2"),
        (0, 4095, "u2"),
        (0, 65535, ">u2"),
        (30000, 31000, "u2"),
        (-1000, 1000, "i2"),
        (0, 10**6, "u4"),
        (0, 1, "f4"),
        (0, 0.01, "f4"),
        (-3, 4000, "f8"),
    ],
)
def test_tiff_values_are_scaled_to_full_contrast(tmp_path, levels, low, high, dtype):
    values = scale_levels(levels, low, high, dtype)
    images, problems = decode_files(tmp_path, [encode_tiff(v, compression="lzw") for v in values])
    assert np.abs(images - levels).max() <= 1
    assert not problems


def test_12_bit_colour_png_and_arrays_keep_contrast(tmp_path):
    values = scale_levels(LEVELS, 0, 4095, "u2")
    images, _ = decode_files(tmp_path / "png", map(imagecodecs.png_encode, values))
    assert np.array_equal(images, LEVELS)
    dark_half = values[2:] // 4  # the parts of an array file share one range
    np.savez(
        tmp_path / "a.npz", x_train=values[:2], y_train=[0, 1], x_test=dark_half, y_test=[0, 1]
    )
    images = load(prepare(str(tmp_path / "a.npz"))).images
    assert images.max((1, 2, 3)).tolist() == [255, 255, 64, 64]


def test_one_range_serves_labelled_and_unlabelled_images_despite_outliers(tmp_path):
    values = scale_levels(GREY, 0, 4095, "f4")
    values[0, 0, :2] = np.nan, 10**6
    values[3] /= 4
    images, _ = decode_files(tmp_path / "labelled", map(encode_tiff, values))
    assert images[0, 0, :2].tolist() == [0, 255]
    assert images.max((1, 2)).tolist() == [255, 255, 255, 64]
    ranges = load(prepare(str(tmp_path / "labelled"))).value_ranges
    unlabelled = write_files(tmp_path / "unlabelled", {"0.tif": encode_tiff(values[3])})
    assert np.array_equal(load(prepare_unlabelled(unlabelled, ranges)).images[0, 0], images[3])


def test_planar_rotated_and_inverted_tiffs_are_upright(tmp_path):
    values = LEVELS.astype("u2") * 257
    contents = [
        encode_tiff(values[0].transpose(2, 0, 1), planarconfig="separate"),
        encode_tiff(np.rot90(values[1]), extratags=[(274, "H", 1, 6, True)]),
        encode_tiff(65535 - values[2, ..., 0], photometric="miniswhite"),
        encode_tiff(values[3], bigtiff=True, tile=(16, 16)),
    ]
    expected = LEVELS.copy()
    expected[2] = expected[2, ..., :1]
    assert np.array_equal(decode_files(tmp_path, contents)[0], expected)


def test_data_channels_of_files_are_not_read_as_alpha(tmp_path):
    with_depth = np.concatenate([LEVELS, LEVELS[..., :1] // 12], axis=3)
    contents = [
        encode_tiff(with_depth[0], extrasamples=["unspecified"]),
        encode_image(with_depth[1]),
        encode_tiff(LEVELS[2, ..., :2], photometric="minisblack", planarconfig="contig"),
        encode_tiff(np.dstack([LEVELS[3], 255 * (GREY[3] > 99).astype("u1")]), extrasamples=[2]),
    ]
    expected = LEVELS.copy()
    expected[2, ..., 2], expected[3, GREY[3] <= 99] = 0, 255
    images, problems = decode_files(tmp_path, contents)
    assert np.array_equal(images, expected)
    assert problems == [
        "images of which only the first three channels are read: 1 (first: a/0.tif)"
    ]


@pytest.mark.parametrize(
    ("images", "expected", "problem_count"),
    [
        (LEVELS[..., :2], LEVELS * [1, 1, 0], 0),
        (np.concatenate([LEVELS, LEVELS[::-1, ..., :1]], 3), LEVELS, 1),
        (np.concatenate([LEVELS, np.full_like(LEVELS[..., :1], 20)], 3), LEVELS, 1),
        (np.stack([0 * GREY, 255 - GREY], 3), GREY[..., None], 0),
    ],
    ids=["two stains", "depth", "constant depth", "ink in alpha"],
)
def test_last_channel_of_array_is_alpha_only_if_it_looks_so(
    tmp_path, images, expected, problem_count
):
    np.savez(tmp_path / "set.npz", images=images, labels=[0, 0, 1, 1])
    directory, diagnostics = prepare_with_diagnostics(str(tmp_path / "set.npz"))
    assert np.array_equal(load(directory).images.transpose(0, 2, 3, 1), expected)
    assert len(diagnostics.problems) == problem_count


def test_unsupported_tiff_is_not_called_corrupt(tmp_path):
    intact = [encode_tiff(values.astype("f4") / 255) for values in GREY]
    contents = [intact[0], encode_tiff(GREY[1].astype("c8")), intact[2], intact[3][:2000]]
    _, problems = decode_files(tmp_path, contents)
    assert problems[0].startswith("a/1.tif: left out (TIFF samples of type complex64")
    assert problems[1].startswith("b/3.tif: left out (corrupt")
