import os
import struct
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import Image

from fsaug.data import limits, load, prepare
from fsaug.data.summary import describe_source
from tests.data.dataset_writers import encode_image, make_class_files, make_noise, write_files

# Four uniform quadrants of different values, so that any rotation or flip is detected.
QUADRANTS = np.kron(np.array([[20, 90], [160, 230]], np.uint8), np.ones((48, 48), np.uint8))
PIL_IMAGE = Image.fromarray(QUADRANTS)


def load_source(path):
    return load(prepare(str(path)))


def encode_rotated(image_format):
    exif = Image.Exif()
    exif[0x0112] = 6  # orientation: rotate 90° clockwise for display
    return encode_image(PIL_IMAGE.transpose(Image.Transpose.ROTATE_90), image_format, exif=exif)


ENCODINGS = {
    "grey.png": encode_image(PIL_IMAGE),
    "upper.JPG": encode_image(PIL_IMAGE.convert("RGB"), "JPEG"),
    "misnamed.jpg": encode_image(PIL_IMAGE),
    "cmyk.jpeg": encode_image(PIL_IMAGE.convert("CMYK"), "JPEG"),
    "palette.gif": encode_image(PIL_IMAGE.convert("RGB").quantize(4), "GIF"),
    "palette.png": encode_image(PIL_IMAGE.convert("RGB").quantize(4)),
    "opaque.png": encode_image(PIL_IMAGE.convert("RGBA")),
    "ink-in-alpha.png": encode_image(np.dstack([0 * QUADRANTS, 255 - QUADRANTS])),
    "16-bit.png": encode_image(QUADRANTS.astype(np.uint16) * 257),
    "16-bit.tif": encode_image((QUADRANTS.astype(np.uint16) * 257).astype(">u2"), "TIFF"),
    "16-bit.pgm": encode_image(QUADRANTS.astype(np.uint16) * 257, "PPM"),
    "float.tiff": encode_image(QUADRANTS.astype(np.float32) / 255, "TIFF"),
    "small.bmp": encode_image(QUADRANTS[::8, ::8], "BMP"),
    "wide.webp": encode_image(np.pad(QUADRANTS, ((0, 0), (70, 70))), "WEBP", lossless=True),
    "rotated.jpg": encode_rotated("JPEG"),
    "rotated.png": encode_rotated("PNG"),
    "rotated.tif": encode_rotated("TIFF"),
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_every_encoding_decodes_to_same_pixels(tmp_path, name):
    data = load_source(write_files(tmp_path, {f"a/{name}": ENCODINGS[name], **make_class_files()}))
    assert data.class_names[0] == "a"
    corners = data.images[0][:, 8::16, 8::16].astype(int)
    assert np.abs(corners - [[20, 90], [160, 230]]).max() <= 3


def test_transparent_palette_colour_becomes_white(tmp_path):
    transparent = encode_image(Image.new("P", (9, 9)), transparency=0)
    assert (
        load_source(write_files(tmp_path, {"a/1.png": transparent, **make_class_files()})).images[0]
        == 255
    ).all()


def test_grey_stored_as_rgb_has_one_channel(tmp_path):
    files = {"a/1.png": ENCODINGS["opaque.png"], "b/1.png": encode_image(make_noise(0, 32, 32))}
    assert load_source(write_files(tmp_path, files)).images.shape == (2, 1, 32, 32)


@pytest.mark.parametrize("name", ["set", "set.zip", "set.tar", "set.tar.gz", "set.tar.xz"])
def test_archive_format_order_and_extra_files_do_not_change_decoded_bytes(tmp_path, name):
    clean = make_class_files()
    with_extra_files = {f"./export/pets/{n}": c for n, c in reversed(clean.items())}
    with_extra_files |= {
        "README.txt": b"pets",
        "preview.png": ENCODINGS["grey.png"],
        "__MACOSX/export/pets/cat/._0.png": b"\0",
        "export/pets/.thumbnails/0.png": ENCODINGS["grey.png"],
        "export/pets/cat/.hidden.png": ENCODINGS["grey.png"],
        "export/pets/cat/Thumbs.db": b"\0",
        "export/pets/cat/old.zip": b"\0",
        "export/pets/cat/2_copy.PNG": clean["cat/2.png"],
    }
    expected = prepare(str(write_files(tmp_path / "clean", clean)))
    actual = prepare(str(write_files(tmp_path / name, with_extra_files)))
    assert {f.name: f.read_bytes() for f in actual.iterdir()} == {
        f.name: f.read_bytes() for f in expected.iterdir()
    }
    np.testing.assert_array_equal(
        load(actual).images[4], make_noise([0, 1, 1], 32, 32, 3).T.swapaxes(1, 2)
    )


@pytest.mark.parametrize("name", ["set", "set.zip", "set.tar"])
def test_class_names_are_normalised_to_nfc(tmp_path, name):
    files = {unicodedata.normalize("NFD", "crème brûlée/1.png"): ENCODINGS["grey.png"]}
    files["猫/1.png"] = encode_image(make_noise(0, 9, 9))
    assert load_source(write_files(tmp_path / name, files)).class_names == ["crème brûlée", "猫"]


def test_train_and_test_directories_are_pooled(tmp_path):
    write_files(tmp_path / "Train", make_class_files(0))
    write_files(tmp_path / "test", make_class_files(1))
    data = load_source(tmp_path)
    assert (data.class_names, len(data.labels)) == (["cat", "dog"], 12)


def test_symlinks_are_followed_except_cycles(tmp_path):
    link_target = write_files(tmp_path / "link_target", make_class_files())
    (tmp_path / "set").mkdir()
    for name in ("cat", "dog"):
        (tmp_path / "set" / name).symlink_to(link_target / name)
    (link_target / "cat/up").symlink_to(tmp_path / "set")
    assert len(load_source(tmp_path / "set").labels) == 6


def make_png_with_declared_size(side):
    content = bytearray(ENCODINGS["grey.png"])
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


def test_unusable_files_are_reported_and_skipped(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(limits, "MAX_IMAGE_BYTES", 10_000)
    files = make_class_files()
    unusable = {
        "cat/cut.png": (files["cat/0.png"][:900], "corrupt"),
        "cat/empty.jpg": (b"", "corrupt, or not an image"),
        "cat/heavy.png": (bytes(10_001), "over the limit"),
        "cat/large.png": (make_png_with_declared_size(9_000), "over the limit of 80 megapixels"),
        "cat/vast.png": (make_png_with_declared_size(90_000), "over the limit of 80 megapixels"),
        "cat/phone.HEIC": (b"\0", "this format is not read"),
        "dog/stray.png": (
            files["cat/1.png"],
            "same pixels as cat/1.png, which is in another class",
        ),
        "loose.png": (ENCODINGS["grey.png"], "not in a class folder"),
    }
    source = write_files(
        tmp_path / "set", files | {name: content for name, (content, _) in unusable.items()}
    )
    (source / "fish").mkdir()
    (source / "dog/gone.png").symlink_to("nowhere")
    os.mkfifo(source / "dog/pipe.png")

    text = describe_source(str(source), tmp_path / "sheet.png")
    for name, (_, reason) in unusable.items():
        assert f"{name}: left out ({reason}" in text
    assert "dog/gone.png: left out (a broken link" in text
    assert "dog/pipe.png: left out" in text
    assert "fish: class left out (no usable image)" in text
    data = load_source(source)
    assert (data.class_names, len(data.labels)) == (["cat", "dog"], 6)
    assert "cat/cut.png: left out" in caplog.text  # from the cache, too
    assert "1 more problems" in caplog.text


@pytest.mark.parametrize(
    ("name", "end_offset"),
    [("a.zip", 9000), ("a.tar.gz", 9000), ("a.tar.gz", -4), ("a.tar.gz", 0), ("a.tar.xz", 9000)]
    # A member takes 4096 bytes: truncate between two members, in a header and in an image.
    + [("a.tar", 4 * 4096 + extra) for extra in (0, 100, 1000)],
)
def test_truncated_archive_raises(tmp_path, name, end_offset):
    archive = write_files(tmp_path / name, make_class_files())
    archive.write_bytes(archive.read_bytes()[:end_offset])
    with pytest.raises(ValueError, match=f"{name}: truncated.*download it again"):
        load_source(archive)


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        ({"notes.txt": b"", "a.npz": b""}, r"no data that fsaug reads \(first files: a.npz"),
        ({"1.png": ENCODINGS["grey.png"]}, "no usable image is in a class directory"),
        ({"cat/1.png": ENCODINGS["grey.png"]}, "'cat' is the only class"),
        (
            {"cat/1.png": ENCODINGS["grey.png"], "dog/1.png": b"x"},
            "only class.*dog/1.png: left out",
        ),
    ],
)
def test_directory_without_two_classes_raises(tmp_path, files, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        load_source(write_files(tmp_path, files))


@pytest.mark.parametrize("name", ["set", "set.zip"])
def test_too_many_files_are_rejected(tmp_path, monkeypatch, name):
    monkeypatch.setattr(limits, "MAX_IMAGE_COUNT", 5)
    with pytest.raises(ValueError, match="more than the limit of 5 files"):
        load_source(write_files(tmp_path / name, make_class_files()))
