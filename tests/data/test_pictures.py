import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms
from support import display_p3, random_images

from ddpm.data.fitting import fit_arrays
from ddpm.data.pictures import decode
from ddpm.data.targets import Target, Unreadable

CORNERS = np.array([[[200, 40, 40], [40, 170, 70]], [[50, 60, 190], [230, 210, 100]]], np.uint8)
PIXELS = CORNERS.repeat(32, 0).repeat(32, 1)
COLOUR = Image.fromarray(PIXELS)
GREY = np.asarray(COLOUR.convert("L"))


def read(image, kind, size=(64, 64), channels=3, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return decode(io.BytesIO(file.getvalue()), Target(size, channels)).pixels.astype(int)


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        *[("RGB", kind) for kind in ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "PPM", "TGA", "GIF", "JPEG2000", "ICO")],
        *[("RGBA", "PNG"), ("CMYK", "JPEG"), ("CMYK", "TIFF"), ("YCbCr", "JPEG"), ("LAB", "TIFF")],
    ],
)
def test_formats_and_colour_modes(mode, kind):
    assert np.abs(read(COLOUR.convert(mode), kind) - PIXELS).mean() < 3


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (GREY, "PNG"),
        (GREY.astype(np.uint16) * 257, "PNG"),
        (GREY.astype(np.uint16) * 257, "PPM"),
        ((GREY.astype(np.uint16) * 257).astype(">u2"), "TIFF"),
        (GREY.astype(np.float32) / 255, "TIFF"),
    ],
)
def test_deep_images_are_scaled(values, kind):
    np.testing.assert_array_equal(read(Image.fromarray(values), kind, channels=1)[..., 0], GREY)


def test_values_outside_any_known_range_are_not_clipped():
    with pytest.raises(Unreadable, match="run from"):
        read(Image.fromarray(GREY.astype(np.float32)), "TIFF")


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(
    ("orientation", "stored"), [(2, PIXELS[:, ::-1]), (6, np.rot90(PIXELS)), (8, np.rot90(PIXELS, -1))]
)
def test_exif_orientation(kind, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert np.abs(read(Image.fromarray(stored), kind, exif=exif) - PIXELS).mean() < 3


@pytest.mark.parametrize(
    ("image", "options", "expected"),
    [
        (Image.new("RGBA", (8, 8), (0, 0, 0, 128)), {}, 127),
        (Image.new("LA", (8, 8), (0, 0)), {}, 255),
        (Image.new("P", (8, 8), 0), {"transparency": 0}, 255),
        (Image.new("RGB", (8, 8), (1, 2, 3)), {"transparency": (1, 2, 3)}, 255),
    ],
)
def test_transparency_is_over_white(image, options, expected):
    assert (read(image, "PNG", **options) == expected).all()


@pytest.mark.parametrize("mode", ["1", "P", "L"])
def test_shrinking_is_antialiased(mode):
    checks = Image.fromarray((np.indices((256, 256)).sum(axis=0) % 2 * 255).astype(np.uint8)).convert(mode)
    assert np.abs(read(checks, "PNG", (32, 32)) - 127.5).max() < 3


def test_the_centre_is_cropped():
    wide = Image.fromarray(np.pad(PIXELS, [(0, 0), (40, 40), (0, 0)]))
    np.testing.assert_array_equal(read(wide, "PNG"), PIXELS)
    np.testing.assert_array_equal(read(COLOUR, "PNG", (32, 64)), PIXELS[16:48])


@given(st.integers(5, 40), st.integers(5, 40), st.sampled_from([3, 4]), st.sampled_from([1, 3]))
def test_an_array_reads_as_its_file_does(height, width, own_channels, channels):
    images = random_images(1, (height, width, own_channels))
    expected = read(Image.fromarray(images[0]), "PNG", (12, 16), channels)
    np.testing.assert_array_equal(fit_arrays(images, Target((12, 16), channels))[0], expected)


def test_a_huge_image_is_refused_from_its_header():
    file = io.BytesIO()
    COLOUR.save(file, "PNG")
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + file.getvalue()[24:29]
    forged = file.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + file.getvalue()[33:]
    with pytest.raises(Unreadable, match="over the limit of 178,956,970 pixels"):
        decode(io.BytesIO(forged), Target((8, 8), 3))


def test_a_colour_profile_is_applied():
    stored = Image.new("RGB", (8, 8), (94, 197, 82))  # what sRGB's (30, 200, 60) is in Display P3
    for kind in ("PNG", "JPEG", "TIFF", "WEBP"):
        assert np.abs(read(stored, kind, icc_profile=display_p3(), quality=100) - [30, 200, 60]).max() <= 4, kind
    assert np.abs(read(stored.quantize(2), "PNG", icc_profile=display_p3()) - [30, 200, 60]).max() <= 2
    assert (read(Image.new("RGBA", (8, 8)), "PNG", icc_profile=display_p3()) == 255).all()


@pytest.mark.parametrize("profile", [ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), b"damaged"])
def test_an_srgb_or_unusable_profile_moves_no_pixel(profile):
    pixels = random_images(1, (64, 64, 3))[0]
    np.testing.assert_array_equal(read(Image.fromarray(pixels), "PNG", icc_profile=profile), pixels)
    np.testing.assert_array_equal(read(Image.fromarray(GREY), "PNG", channels=1, icc_profile=profile)[..., 0], GREY)
