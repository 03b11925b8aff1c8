import numpy as np
import pytest
from PIL import Image

from fsaug.data.contact_sheets import write_sheet
from fsaug.data.summary import describe_source
from tests.data.dataset_writers import encode_image, make_class_files, make_noise, write_files


def find_image(sheet, image):
    """Return the pixel position (y, x) of the C×H×W `image`, scaled by 2, in `sheet`."""
    with Image.open(sheet) as sheet_image:
        pixels = np.asarray(sheet_image)
    tile = np.broadcast_to(image, (3, 32, 32)).transpose(1, 2, 0).repeat(2, 0).repeat(2, 1)
    for y, x in np.argwhere((pixels == tile[0, 0]).all(2)):
        if np.array_equal(pixels[y : y + 64, x : x + 64], tile):
            return y, x
    pytest.fail("the image is not on the sheet")


@pytest.mark.parametrize("channels", [1, 3])
def test_sheet_has_row_per_class_and_gap_at_divider(tmp_path, channels):
    rows = [make_noise(0, 4, channels, 32, 32), make_noise(1, 1, channels, 32, 32)]
    sheet = tmp_path / "new/sheet.png"
    write_sheet(sheet, rows, ["crème\nbrûlée", "long " * 99], divider_after=2)
    ys, xs = zip(*(find_image(sheet, image) for image in rows[0]), strict=True)
    steps = np.diff(xs)
    assert len(set(ys)) == 1
    assert 64 <= steps[0] == steps[2] < steps[1]
    y, x = find_image(sheet, rows[1][0])
    assert y >= ys[0] + 64
    assert x == xs[0] < 400


def test_describe_lists_counts_and_writes_sheet(tmp_path, monkeypatch):
    only_image = make_noise(5, 32, 32, 3)
    write_files(
        tmp_path / "digits",
        make_class_files() | {"e\x1b[2J/1.png": encode_image(only_image), "a.txt": b""},
    )
    monkeypatch.chdir(tmp_path)
    text = describe_source("digits", tmp_path / "sheet.png")  # the directory, not scikit-learn's
    assert "7 colour images at 32×32\n3 classes of 1 to 3 images" in text
    assert "1        3  dog" in text
    assert "e\\x1b[2J: one image" in text
    assert "a.txt: ignored" in text
    assert find_image(tmp_path / "sheet.png", only_image.transpose(2, 0, 1))[0] > 128


def test_describe_truncates_class_table_smallest_first(tmp_path):
    labels = np.repeat(range(200), 3)[:-1]
    images = make_noise(0, len(labels), 8, 8)
    images[9] = images[1]
    np.savez(tmp_path / "set.npz", images=images, labels=labels)
    text = describe_source(str(tmp_path / "set.npz"), tmp_path / "sheet.png")
    assert "name\n     199        2  199\n" in text
    assert "... and 150 more" in text
    assert "duplicate images: 1, of which 1 under another label (first: image 9 repeats 1)" in text
