"""JPEG bytes to RGB arrays and back. Files and telemetry share this decoder, so they cannot disagree."""

import contextlib
import io
import os
import threading
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import PIL.ExifTags
import PIL.Image
import PIL.ImageOps
import simplejpeg

from steerclone.core.arrays import Image

MAX_SIDE_PIXELS = 4096  # OpenCV's warps and the H.264 encoder fail on much longer sides
MAX_FILE_BYTES = 200_000_000  # more than the largest image takes uncompressed
FORMATS = ("JPEG", "PNG", "GIF")
JPEG_QUALITY = 75  # as in Unity's simulator
SHAPE_SAMPLE_COUNT = 9

_WARNINGS_LOCK = threading.Lock()  # `warnings.catch_warnings` is not thread-safe


class ImageDecodeError(ValueError):
    """An image cannot be used. The message is a predicate, such as "is empty", to follow the image's name."""


def decode_image(data: bytes, shape: tuple[int, ...] | None = None, downscale: int = 1) -> Image:
    """Decode a JPEG, PNG or GIF to a (height, width, 3) uint8 RGB array, applying its EXIF orientation.

    Args:
        data: The encoded image.
        shape: The required shape before downscaling, if any.
        downscale: The factor by which to reduce each side, by averaging.

    Raises:
        ImageDecodeError: The data is not a valid image, is too large, or does not have `shape`.
    """
    if not data:
        raise ImageDecodeError("is empty")
    with contextlib.suppress(ValueError):  # Pillow handles everything but a valid, upright JPEG of the right size
        height, width, color_space, _ = simplejpeg.decode_jpeg_header(data)
        if color_space not in ("CMYK", "YCCK") and not _has_exif_rotation(data):
            _check_size(height, width, shape)
            return simplejpeg.decode_jpeg(data, min_height=height // downscale, min_width=width // downscale)
    try:
        with _suppress_pillow_warnings():
            image = PIL.Image.open(io.BytesIO(data), formats=FORMATS)
        _check_size(image.height, image.width, None)  # before any pixel is decoded
        image.load()  # outside the lock, so that threads decode in parallel
        with _suppress_pillow_warnings():
            PIL.ImageOps.exif_transpose(image, in_place=True)
        _check_size(image.height, image.width, shape)
        return np.asarray(_convert_to_rgb(image).reduce(downscale))
    except ImageDecodeError:
        raise
    except PIL.UnidentifiedImageError:
        raise ImageDecodeError("is not an image") from None
    except PIL.Image.DecompressionBombError:
        raise ImageDecodeError(f"is too large (the limit is {MAX_SIDE_PIXELS} pixels per side)") from None
    except OSError, ValueError, SyntaxError:
        raise ImageDecodeError("is corrupted or truncated") from None


@contextlib.contextmanager
def _suppress_pillow_warnings() -> Iterator[None]:
    with _WARNINGS_LOCK, warnings.catch_warnings():
        warnings.simplefilter("ignore", PIL.Image.DecompressionBombWarning)  # MAX_SIDE_PIXELS is a lower limit
        warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # damaged EXIF data does not affect the pixels
        yield


def _check_size(height: int, width: int, shape: tuple[int, ...] | None) -> None:
    if max(height, width) > MAX_SIDE_PIXELS:
        raise ImageDecodeError(f"is too large ({width}x{height}; the limit is {MAX_SIDE_PIXELS} pixels per side)")
    if shape is not None and (height, width) != shape[:2]:
        raise ImageDecodeError(f"is {width}x{height}, not {shape[1]}x{shape[0]}")


def _has_exif_rotation(jpeg: bytes) -> bool:
    if jpeg.find(b"Exif\0\0", 0, 1024) < 0:  # the segment comes first, and the simulator writes none
        return False
    with contextlib.suppress(OSError, SyntaxError, PIL.Image.DecompressionBombError), _suppress_pillow_warnings():
        return PIL.Image.open(io.BytesIO(jpeg), formats=FORMATS).getexif().get(PIL.ExifTags.Base.Orientation, 1) != 1
    return False


def _convert_to_rgb(image: PIL.Image.Image) -> PIL.Image.Image:
    """Convert to 8 bits per channel. Alpha is dropped, because a rendered frame's colors are valid under any alpha."""
    if image.mode.startswith("I"):  # 16-bit gray, which `convert` would clip to white rather than scale
        image = PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image.info.pop("transparency", None)  # or Pillow warns about a palette that has it
    return image.convert("RGB")


def read_image(path: str | Path, shape: tuple[int, ...] | None = None, downscale: int = 1) -> Image:
    """Read a file with `decode_image`. An unreadable file raises ImageDecodeError too."""
    try:
        # A Path would add a tenth to the time of a frame, and a buffer's system calls would each release the GIL.
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                raise ImageDecodeError(f"is too large (the limit is {MAX_FILE_BYTES // 10**6} MB)")
            data = file.read()
    except OSError as error:
        raise ImageDecodeError(f"cannot be read ({error.strerror})") from None
    return decode_image(data, shape, downscale)


def find_modal_shape(paths: Sequence[str | Path]) -> tuple[int, ...] | None:
    """Return the most common shape in an evenly spaced sample of `paths`, or None if none of them decodes."""
    shape_counts = Counter[tuple[int, ...]]()
    for path in paths[:: len(paths) // SHAPE_SAMPLE_COUNT + 1]:
        with contextlib.suppress(ImageDecodeError):
            shape_counts[read_image(path).shape] += 1
    return shape_counts.most_common(1)[0][0] if shape_counts else None


def encode_jpeg(image: Image) -> bytes:
    """Encode an RGB image with the quality and chroma subsampling of Unity's simulator."""
    return simplejpeg.encode_jpeg(np.ascontiguousarray(image), JPEG_QUALITY, colorsubsampling="420", fastdct=False)
