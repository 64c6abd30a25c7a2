"""Images as people have them must come out as the pixels that a person would see."""

import base64
import io
import struct
import zlib

import numpy
import pillow_heif
import pytest
import torch
from PIL import Image, ImageCms

from autodeploy import RequestError
from autodeploy.inputs.images import read_image, read_images
from tests.support.tiny_vision import make_image

pillow_heif.register_heif_opener()

IMAGE = make_image(0, 120, 80)
PIXELS = numpy.array(IMAGE)
GREY = numpy.array(IMAGE.convert("L"))


def saved(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def assert_seen_as(source, expected, tolerance=0):
    """The tolerance is for the mean error, which lossy formats keep small."""
    seen = numpy.array(read_image(source), dtype=int)
    expected = expected if expected.ndim == 3 else numpy.stack([expected] * 3, -1)
    assert seen.shape == expected.shape
    assert abs(seen - expected).mean() <= tolerance


@pytest.mark.parametrize(
    ("kind", "tolerance"),
    [
        *((kind, 0) for kind in ("PNG", "BMP", "TIFF", "PPM", "TGA")),
        *((k, 6) for k in ("JPEG", "WEBP", "AVIF", "HEIF")),
    ],
)
def test_every_common_format_whatever_the_file_is_called(kind, tolerance, tmp_path):
    (path := tmp_path / "ein Bild ü.jpg").write_bytes(saved(IMAGE, kind))
    assert_seen_as(path, PIXELS, tolerance)


def test_each_form_of_one_image_is_scaled_exactly_once(tmp_path):
    (path := tmp_path / "a b.png").write_bytes(data := saved(IMAGE))
    tensor = torch.tensor(PIXELS).permute(2, 0, 1)
    forms = [IMAGE, path, str(path), path.as_uri(), data, bytearray(data), Image.open(path)]
    forms += [PIXELS, PIXELS / 255, PIXELS.transpose(2, 0, 1), PIXELS.astype(numpy.uint16) * 257]
    forms += [tensor, (tensor / 255).requires_grad_(), (tensor / 255).half(), torch.tensor(PIXELS)]
    for encode in (base64.b64encode, base64.encodebytes, lambda data: base64.urlsafe_b64encode(data).rstrip(b"=")):
        forms.append(f"data:image/png;base64,{encode(data).decode()}")
    for form in forms:
        assert_seen_as(form, PIXELS)
    dark = numpy.ones((8, 8, 3), numpy.uint8)  # It must not pass for white floats.
    assert_seen_as(dark, dark)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
@pytest.mark.parametrize(
    ("orientation", "stored"), [(6, numpy.rot90), (8, lambda x: numpy.rot90(x, 3)), (2, numpy.fliplr)]
)
def test_a_photo_is_turned_upright(kind, orientation, stored):
    (exif := Image.Exif())[0x0112] = orientation
    data = saved(Image.fromarray(stored(PIXELS)), kind, exif=exif.tobytes())
    assert_seen_as(data, PIXELS, 6)
    assert_seen_as(opened := Image.open(io.BytesIO(data)), PIXELS, 6)
    assert_seen_as(opened, PIXELS, 6)  # The caller's image was not turned in place.


def test_sloppy_tags_do_not_keep_a_photo_from_being_seen_upright():
    def entry(tag, kind, value):
        return struct.pack("<HHI4s", tag, kind, 1 if kind == 3 else 4, value)

    tags = (
        b"Exif\0\0II*\0\x08\0\0\0\x02\0" + entry(274, 3, b"\6") + entry(282, 2, b"72") + bytes(4)
    )  # Text, not a ratio.
    assert_seen_as(saved(IMAGE.rotate(90, expand=True), "JPEG", exif=tags), PIXELS, 6)
    assert_seen_as(saved(IMAGE, "PNG", exif=b"Exif\0\0junk"), PIXELS)


def test_whole_numbers_of_32_bits_keep_their_brightness():
    for source in (IMAGE.convert("L").convert("I"), Image.fromarray(GREY.astype(numpy.int32) * 257)):
        assert_seen_as(source, GREY)
        assert_seen_as(saved(source, "TIFF"), GREY)


def test_colour_modes():
    assert_seen_as(saved(IMAGE.convert("CMYK"), "JPEG"), PIXELS, 6)
    assert_seen_as(saved(IMAGE.convert("LAB"), "TIFF"), PIXELS, 2)
    assert_seen_as(IMAGE.convert("YCbCr"), PIXELS, 2)
    assert_seen_as(saved(Image.fromarray(GREY > 128)), (GREY > 128) * 255)
    deep = Image.fromarray(GREY.astype(numpy.uint16) * 257)
    for grey in (saved(deep), saved(deep, "TIFF"), saved(deep, "PPM"), GREY, GREY[..., None], torch.tensor(GREY)[None]):
        assert_seen_as(grey, GREY)
    assert_seen_as(saved(Image.fromarray(GREY / numpy.float32(255)), "TIFF"), GREY)


def test_a_colour_profile_is_applied_and_a_broken_one_is_passed_over():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"tXYZ").replace(b"bXYZ", b"rXYZ").replace(b"tXYZ", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "Swap".encode("utf-16-be"))
    assert_seen_as(saved(IMAGE, icc_profile=swapped), PIXELS[..., ::-1], 1)
    assert_seen_as(saved(IMAGE, icc_profile=srgb), PIXELS)
    assert_seen_as(saved(IMAGE, icc_profile=b"junk"), PIXELS)


def test_what_is_transparent_is_white():
    ink = GREY > 128
    black = Image.fromarray(numpy.dstack([numpy.zeros_like(PIXELS), ink * numpy.uint8(255)]))
    keyed = Image.fromarray(ink.astype(numpy.uint8))  # Both its colours are dark.
    deep = Image.fromarray(~ink * numpy.uint16(9))
    sources = [black, saved(black), saved(black.convert("LA")), black.convert("RGBa"), numpy.array(black)]
    sources += [saved(keyed, transparency=0), saved(keyed.convert("P"), transparency=0), saved(deep, transparency=9)]
    for source in sources:
        assert_seen_as(source, ~ink * 255, 1)


def test_an_animation_is_its_first_frame():
    first = IMAGE.quantize()
    animation = saved(first, "GIF", save_all=True, append_images=[make_image(1, 120, 80)])
    assert_seen_as(animation, numpy.array(first.convert("RGB")))


def test_a_thin_strip_gets_a_white_margin():
    seen = numpy.array(read_image(Image.new("L", (1000, 1))))
    assert seen[:, :, 0].tolist() == [[value] * 1000 for value in (255, 255, 0, 255, 255)]


def png_claiming(width, height):
    data = bytearray(saved(Image.new("L", (1, 1))))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


BAD = {
    "huge": (png_claiming(30_000, 30_000), "more than 120,000,000 pixels"),  # Decoded, it would be called damaged.
    "huge strip": (png_claiming(1_000_000, 1), "more than 120,000,000 pixels"),
    "cut JPEG": (saved(IMAGE, "JPEG")[:-300], "damaged"),
    "cut PNG": (saved(IMAGE)[:200], "damaged"),
    "no bytes": (b"", "damaged"),
    "web page": (b"<html>404</html>", "none of the formats JPEG, PNG"),
    "PostScript": (saved(IMAGE, "EPS"), "none of the formats"),
    "bad base64": ("data:image/png;base64,A", "damaged"),
    "bare base64": (base64.b64encode(saved(IMAGE)).decode(), "base64 as a data: URL"),
    "no file": ("no/such.png", r"\('no/such.png'\) is no existing file"),
    "folder": (".", "is no existing file"),
    "URL": ("https://example.invalid/cat.png", "URLs are not fetched"),
    "number": (3, "is a int. Give a PIL image"),
    "no pixels": (Image.new("RGB", (0, 4)), "is empty"),
    "floats to 255": (PIXELS.astype(float), "Give floats from 0 to 1"),
    "normalised": (PIXELS / 128 - 1, "Give floats from 0 to 1"),
    "NaN": (torch.full((3, 4, 4), torch.nan), "Give floats from 0 to 1"),
    "int64": (PIXELS.astype(numpy.int64), "holds int64"),
    "shape": (numpy.zeros((8, 8, 8)), r"shape \[8, 8, 8\]"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_image_is_named_with_its_fault(case):
    source, reason = BAD[case]
    with pytest.raises(RequestError, match=f"^Image 2 .*{reason}"):
        read_image(source, 2)


def test_paths_can_be_forbidden(tmp_path):
    (path := tmp_path / "a.png").write_bytes(saved(IMAGE))
    for source in (path, str(path), path.as_uri(), str(tmp_path / "missing.png")):
        with pytest.raises(RequestError, match="names a file, which is not allowed"):
            read_image(source, allow_paths=False)


def test_the_pixels_of_a_prompt_are_limited_before_they_are_decoded():
    pixels = IMAGE.width * IMAGE.height
    assert len(read_images([saved(IMAGE)] * 3, False, 3 * pixels)) == 3
    only_header = saved(IMAGE)[:100]
    with pytest.raises(RequestError, match="Image 2 takes the prompt past max_image_pixels"):
        read_images([IMAGE, IMAGE, only_header], False, 3 * pixels - 1)
