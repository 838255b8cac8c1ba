"""Generated pictures, and their files."""

import io

import numpy as np
from PIL import ExifTags, Image

# For each EXIF orientation: how a camera stored the pixels of the upright picture.
STORED = {
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: np.rot90,
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def file_of(picture, kind, **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def saved_forms(picture):
    """By name: a file of the RGB `picture`, and the upright RGB picture that the file stands for."""

    def lossy(file):
        return file, Image.open(io.BytesIO(file)).convert("RGB")

    def turned(orientation, kind):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        stored = Image.fromarray(STORED[orientation](np.asarray(picture)))
        return file_of(stored, kind, exif=exif, lossless=True)

    grey, palette, with_alpha = picture.convert("L"), picture.quantize(16), picture.copy()
    with_alpha.putalpha(grey)
    sideways, as_stored = lossy(turned(6, "JPEG"))
    return {
        "jpeg": lossy(file_of(picture, "JPEG")),
        "progressive": lossy(file_of(picture, "JPEG", progressive=True)),
        "cmyk": lossy(file_of(picture.convert("CMYK"), "JPEG")),
        "sideways jpeg": (sideways, Image.fromarray(np.rot90(np.asarray(as_stored), -1))),
        "webp": lossy(file_of(picture, "WEBP")),
        "sideways webp": (turned(8, "WEBP"), picture),
        "unreadable exif": (file_of(picture, "PNG", exif=b"Exif\0\0nonsense"), picture),
        "alpha": (file_of(with_alpha, "PNG"), picture),
        "palette": (file_of(palette, "PNG", transparency=bytes(range(16))), palette.convert("RGB")),
        "grey": (file_of(grey, "PNG"), grey.convert("RGB")),
        "grey with alpha": (file_of(with_alpha.convert("LA"), "PNG"), grey.convert("RGB")),
        "16-bit": (file_of(Image.fromarray(np.uint16(grey) * 257), "PNG"), grey.convert("RGB")),
        "1-bit": lossy(file_of(picture.convert("1"), "PNG")),
    } | {f"orientation {each}": (turned(each, "PNG"), picture) for each in STORED}
