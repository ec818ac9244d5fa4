import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.support.image_chats import file_of
from tests.support.tiny_vision import random_image
from xpuray.errors import RequestError
from xpuray.images.decoding import decode

PHOTO = random_image(24, 40)


def pixels(image, file_format="PNG", **options):
    return np.asarray(decode(file_of(image, file_format, **options))).astype(int)


def claiming(width, height):
    """A PNG whose header states this size."""
    data = file_of(PHOTO)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize("file_format", ["PNG", "WEBP", "BMP"])
def test_a_lossless_file_gives_its_pixels(file_format):
    assert np.array_equal(pixels(PHOTO, file_format, lossless=True), PHOTO)


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1), (8, 1)])
def test_a_photo_is_turned_as_its_exif_says(orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert np.array_equal(pixels(PHOTO, "JPEG", exif=exif), np.rot90(pixels(PHOTO, "JPEG"), turns))


@pytest.mark.parametrize("file_format", ["PNG", "WEBP"])
def test_exif_that_cannot_be_read_is_passed_over(file_format):
    assert np.array_equal(pixels(PHOTO, file_format, lossless=True, exif=b"Exif\0\0not a TIFF header"), PHOTO)


def test_a_photo_is_turned_though_another_tag_has_a_wrong_type():
    orientation, resolution = struct.pack("<HHII", 0x0112, 3, 1, 6), struct.pack("<HHI4s", 0x011A, 2, 4, b"abc")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution + bytes(4)
    assert np.array_equal(pixels(PHOTO, exif=exif), np.rot90(PHOTO, -1))


def test_what_is_transparent_lies_on_white():
    alpha = np.asarray(random_image(24, 40, 1))[..., :1]
    expected = np.asarray(PHOTO) * (alpha / 255) + (255 - alpha)
    assert np.abs(pixels(Image.fromarray(np.dstack([PHOTO, alpha]))) - expected).max() <= 0.5
    assert (pixels(Image.new("LA", (2, 2), (0, 0))) == 255).all()


def test_a_palette_gives_its_colours_and_its_transparent_one_is_white():
    image = Image.frombytes("P", (2, 1), bytes([0, 1]))
    image.putpalette([10, 20, 30, 40, 50, 60])
    assert pixels(image).tolist() == [[[10, 20, 30], [40, 50, 60]]]
    assert pixels(image, transparency=0).tolist() == [[[255, 255, 255], [40, 50, 60]]]


def test_sixteen_bits_are_scaled_and_not_clipped():
    image = Image.fromarray(np.array([[0, 0x4040, 0xFFFF]], np.uint16))
    assert pixels(image).tolist() == [[[0] * 3, [0x40] * 3, [255] * 3]]
    assert pixels(image, transparency=0)[0, :, 0].tolist() == [255, 0x40, 255]


def test_cmyk_becomes_rgb():
    assert np.abs(pixels(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG") - [0, 255, 255]).max() <= 2


@pytest.mark.parametrize("file_format", ["GIF", "PNG", "WEBP"])
def test_an_animation_gives_its_first_frame(file_format):
    red, blue = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    assert (pixels(red, file_format, save_all=True, append_images=[blue], lossless=True) == [255, 0, 0]).all()


@pytest.mark.parametrize("file_format", ["PNG", "JPEG", "WEBP", "GIF", "BMP"])
def test_a_truncated_file_is_refused(file_format):
    data = file_of(PHOTO, file_format)
    for length in (0, 10, len(data) // 2, len(data) - 40):
        with pytest.raises(RequestError, match=r"^Could not process image.*(cut short|not a whole)"):
            decode(data[:length])


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (claiming(8001, 8000), "more than 64,000,000 pixels"),
        (claiming(100_000, 100_000), "more than 64,000,000 pixels"),
        (claiming(1, 60_000_000), "200 times as long"),
        (file_of(PHOTO, "TIFF"), "PNG, JPEG"),
        (file_of(PHOTO, "EPS"), "PNG, JPEG"),
    ],
    ids=["large", "bomb", "thin", "tiff", "eps"],
)
def test_size_and_format_are_judged_from_the_header(data, words):
    with pytest.raises(RequestError, match=words):
        decode(data)
