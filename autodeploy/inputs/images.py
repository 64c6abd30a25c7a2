"""Decodes an image, in any form that a caller may have it, into the upright sRGB pixels that a person would see."""

from __future__ import annotations

import base64
import io
import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_to_bytes, urlsplit

import numpy
from PIL import ExifTags, Image, ImageCms

from autodeploy.errors import InvalidRequestError, describe
from autodeploy.utils.lazy_torch import torch

MAX_PIXELS = 120_000_000
MAX_ASPECT = 200  # Processors reject a thinner strip, or scale its short side up until memory runs out.
LOW_DETAIL_EDGE = 512  # As in OpenAI's API.
# Pillow knows more, but some of those run another program on the file.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "ICO", "PPM", "QOI", "TGA")
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TOO_LARGE = f"has more than {MAX_PIXELS:,} pixels. Scale it down."


class _ImageRejected(Exception):
    """Says why an image cannot be used. Its text completes a sentence that starts with "Image 0"."""


@dataclass(frozen=True)
class LowDetail:
    """An image that is to be scaled down to fit a square of `LOW_DETAIL_EDGE` pixels."""

    source: Any


def read_images(sources: list[Any], allow_paths: bool, max_pixels: int) -> list[Image.Image]:
    """Decodes the images of a prompt, which may have `max_pixels` together. A small file can hold very many."""
    images = []
    pixels_left = max_pixels
    for number, source in enumerate(sources):
        is_low_detail = isinstance(source, LowDetail)
        image = read_image(source.source if is_low_detail else source, number, allow_paths, pixels_left)
        pixels_left -= image.width * image.height
        images.append(_in_low_detail(image) if is_low_detail else image)
    return images


def _in_low_detail(image: Image.Image) -> Image.Image:
    longest = max(image.size)
    if longest <= LOW_DETAIL_EDGE:
        return image
    width, height = (math.ceil(edge * LOW_DETAIL_EDGE / longest) for edge in image.size)  # No strip gets thinner.
    return image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3)


def read_image(source: Any, number: int = 0, allow_paths: bool = True, pixels_left: int = MAX_PIXELS) -> Image.Image:
    """Decodes an image.

    Args:
        source: A PIL image, a path, a data: URL, a file's bytes, an array or a tensor. It is not changed.
        number: The image's position in the prompt, for error messages.
        allow_paths: Whether `source` may name a file on this machine.
        pixels_left: How many pixels the prompt still has room for.

    Returns:
        A new RGB image.

    Raises:
        InvalidRequestError: If the image is not allowed, is too large or cannot be decoded.
    """
    name = f"Image {number}"
    if isinstance(source, str | os.PathLike) and not str(source).lower().startswith("data:"):
        name += f" ({str(source)[:200]!r})"
    try:
        image = _open(source, allow_paths)
        if not image.width or not image.height:
            raise _ImageRejected("is empty.")
        num_pixels = math.prod(_canvas_size(*image.size))  # So far only the header was read.
        if num_pixels > MAX_PIXELS:
            raise _ImageRejected(_TOO_LARGE)
        if num_pixels > pixels_left:
            raise _ImageRejected("takes the prompt past max_image_pixels. Scale the images down, or raise that limit.")
        image.load()  # Some decoders turn the image themselves.
        pixels = _in_8_bits(image)
        pixels = _in_srgb(pixels)
        pixels = _on_white(pixels)
        return _upright(pixels, image)
    except _ImageRejected as error:
        raise InvalidRequestError(f"{name} {error}") from None
    except Image.DecompressionBombError:
        raise InvalidRequestError(f"{name} {_TOO_LARGE}") from None
    except Exception as error:  # Each decoder has errors of its own.
        raise InvalidRequestError(f"{name} is damaged ({describe(error)}). Save or download it again.") from error


def _open(source: Any, allow_paths: bool) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, numpy.ndarray | torch.Tensor):
        return _from_array(source)
    if isinstance(source, str | os.PathLike):
        source = _read_named(os.fsdecode(source), allow_paths)
    if not isinstance(source, bytes | bytearray | memoryview):
        raise _ImageRejected(f"is a {type(source).__name__}. Give a PIL image, a path, bytes, an array or a tensor.")
    try:
        return Image.open(io.BytesIO(source), formats=_formats())
    except Image.UnidentifiedImageError:
        if bytes(source[4:8]) == b"ftyp" and "HEIF" not in _formats():
            raise _ImageRejected("may be a HEIC file. For those, pip install 'autodeploy[vision]'.") from None
        raise _ImageRejected(f"is damaged, or in none of the formats {', '.join(_formats())}.") from None


@cache
def _formats() -> list[str]:
    with suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _read_named(name: str, allow_paths: bool) -> bytes:
    """Returns the bytes that a data: URL holds, or those of the file that a path or a file: URL names."""
    if name[:5].lower() == "data:":
        header, _, payload = name.partition(",")
        data = unquote_to_bytes(payload)
        if header.lower().endswith(";base64"):
            return base64.b64decode(data + b"==", altchars=b"-_")
        return data
    if name.lower().startswith("file://"):
        name = unquote(urlsplit(name).path)
    elif re.match(r"\s*\w+://", name):
        raise _ImageRejected("is a URL, and URLs are not fetched. Download it, and give its bytes or a data: URL.")
    if not allow_paths:
        raise _ImageRejected("names a file, which is not allowed here. Send it as a data: URL.")
    try:
        path = os.path.expanduser(name)
        if not os.path.isfile(path):  # Reading a device or a pipe may never end.
            raise _ImageRejected("is no existing file. Give a file's path, or base64 as a data: URL.")
        return Path(path).read_bytes()
    except OSError as error:
        raise _ImageRejected(f"cannot be read ({error.strerror}).") from None


def _from_array(source: Any) -> Image.Image:
    # Where both ends could be the channels, a tensor has them first and an array last, as their libraries do.
    candidate_axes = (2, 0)
    if isinstance(source, torch.Tensor):
        candidate_axes = (0, 2)
        if source.is_floating_point():
            source = source.float()
        source = source.numpy(force=True)
    channel_axes = []
    if source.ndim == 3:
        channel_axes = [axis for axis in candidate_axes if source.shape[axis] in (1, 3, 4)]
    if not source.size or not (channel_axes or source.ndim == 2):
        raise _ImageRejected(f"has the shape {list(source.shape)}. Give [H, W], or 1, 3 or 4 channels first or last.")
    if channel_axes:
        source = numpy.moveaxis(source, channel_axes[0], 2)
    values = _as_bytes(source)
    if values.shape[2:] == (1,):
        values = values[..., 0]
    return Image.fromarray(values)


def _as_bytes(values: Any) -> Any:
    """Scales an array of uint16, bools, or floats from 0 to 1, to uint8."""
    if values.dtype.kind == "u" and values.itemsize == 1:
        return values
    if values.dtype.kind == "u" and values.itemsize == 2:
        return (values / numpy.float32(257)).round().astype(numpy.uint8)
    if values.dtype.kind not in "fb":
        raise _ImageRejected(f"holds {values.dtype} values. Give uint8, or floats from 0 to 1.")
    if not -1e-3 <= values.min() <= values.max() <= 1 + 1e-3:
        raise _ImageRejected(
            f"has values from {values.min():g} to {values.max():g}. Give floats from 0 to 1, or uint8."
        )
    return (values.astype(numpy.float32) * 255).round().astype(numpy.uint8)


def _upright(canvas: Image.Image, source: Image.Image) -> Image.Image:
    """Turns the canvas as the source's EXIF orientation says.

    Pillow's own function writes all tags anew, and so fails on any sloppy one. Viewers ignore those.
    """
    try:
        turn = _EXIF_TRANSPOSES[source.getexif()[ExifTags.Base.Orientation]]
    except Exception:
        return canvas
    return canvas.transpose(turn)


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Scales deeper greys to 8 bits. Pillow's own conversion would clip them to white."""
    if image.mode[0] not in "IF":
        return image
    values = numpy.asarray(image)
    if image.mode == "I" and 0 <= values.min() <= values.max() < 2**16:
        is_deep = values.max() > 255 or image.format in ("PNG", "PPM")  # Pillow widens the 16-bit files of these.
        values = values.astype(numpy.uint16 if is_deep else numpy.uint8)
    result = Image.fromarray(_as_bytes(values))
    if "transparency" in image.info:
        result.putalpha(Image.fromarray(values != image.info["transparency"]))
    return result


def _in_srgb(image: Image.Image) -> Image.Image:
    """Converts to sRGB. The mode is RGBA if any of the image may be transparent, and otherwise RGB."""
    if image.mode == "La":
        image = image.convert("LA")
    result = image.convert("RGBA" if image.has_transparency_data else "RGB")
    embedded_profile = image.info.get("icc_profile")
    if not embedded_profile:
        return result
    source = result
    if image.mode in ("CMYK", "L") and result.mode == "RGB":  # The profile describes the original channels.
        source = image
    with suppress(OSError, ImageCms.PyCMSError):  # Viewers also ignore a profile that they cannot use.
        profile = ImageCms.ImageCmsProfile(io.BytesIO(embedded_profile))
        if "sRGB" not in ImageCms.getProfileDescription(profile):
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(source, profile, srgb, outputMode=result.mode) or result
    return result


def _canvas_size(width: int, height: int) -> tuple[int, int]:
    """Returns the smallest size that holds the image and is no thinner than `MAX_ASPECT` allows."""
    return max(width, math.ceil(height / MAX_ASPECT)), max(height, math.ceil(width / MAX_ASPECT))


def _on_white(image: Image.Image) -> Image.Image:
    """Centres the image on a white canvas, which shows through what is transparent and widens a thin strip."""
    width, height = image.size
    canvas = Image.new("RGB", _canvas_size(width, height), "white")
    corner = ((canvas.width - width) // 2, (canvas.height - height) // 2)
    mask = image if image.mode == "RGBA" else None
    canvas.paste(image, corner, mask)
    return canvas
