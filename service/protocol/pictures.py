"""Decodes a picture file into the pixels that a model takes.

Every pixel is decoded and resampled, as in transformers. JPEG's reduced decoding would halve the time of a
large photograph, but it changes the pixels.
"""

import contextlib
import io
import struct
import warnings

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from opserve.runtime.core.errors import InvalidError, TooLargeError
from opserve.runtime.core.images import HeightWidth, ImageSettings
from opserve.runtime.core.tensors import Array, Buffer

# A phone's 64-megapixel photograph fits. Pillow keeps four bytes for each pixel.
MAX_PIXELS = 1 << 26
_FORMATS = ("JPEG", "PNG", "WEBP")

# Pillow warns of oddities in callers' files, which do not belong in the server's log.
warnings.filterwarnings("ignore", module=r"PIL\.")


def read_picture(data: Buffer, settings: ImageSettings) -> Array:
    """One row of the model's input: the picture upright, resized, cropped and normalised."""
    picture = _decode(data, "L" if len(settings.levels) == 1 else "RGB")
    if settings.resize:
        height, width = _resized(picture, settings.resize)
        if height * width > MAX_PIXELS:
            raise InvalidError(f"the picture of {picture.width}x{picture.height} is too narrow to be resized")
        picture = picture.resize((width, height), settings.resample)
    for height, width in settings.crops:
        left, top = (picture.width - width) // 2, (picture.height - height) // 2
        picture = picture.crop((left, top, left + width, top + height))
    channels = [
        levels.take(np.asarray(band)) for levels, band in zip(settings.levels, picture.split(), strict=True)
    ]
    return np.stack(channels, 0 if settings.has_channels_first else -1)


def _decode(data: Buffer, mode: str) -> Image.Image:
    too_large = f"the limit is {MAX_PIXELS} pixels"
    try:
        picture: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if picture.width * picture.height > MAX_PIXELS:
            raise TooLargeError(f"the picture is {picture.width}x{picture.height}; {too_large}")
        picture.load()
        # Unreadable EXIF leaves the picture as it is stored. Pillow also fails to write back some cameras'
        # tags, but it has turned the picture by then.
        with contextlib.suppress(SyntaxError, struct.error, TypeError, ValueError):
            ImageOps.exif_transpose(picture, in_place=True)
        if picture.mode == "I;16":  # Pillow's conversion would turn every value above 255 white.
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        return picture if picture.mode == mode else picture.convert(mode)
    except (TooLargeError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise TooLargeError(f"the picture is too large; {too_large}") from None
    except UnidentifiedImageError:
        raise InvalidError("the picture is not a JPEG, PNG or WebP file, or its header is damaged") from None
    except Exception as error:  # Pillow reports damage with many types of exception.
        raise InvalidError(f"the picture is damaged: {error}") from None


def _resized(picture: Image.Image, resize: HeightWidth | int) -> HeightWidth:
    if not isinstance(resize, int):
        return resize
    shorter = min(picture.size)
    return resize * picture.height // shorter, resize * picture.width // shorter
