"""Pictures become the pixels that transformers' processors give."""

import io
import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from opserve.runtime.core.errors import InvalidError, TooLargeError
from opserve.runtime.core.images import PROCESSORS, image_settings
from opserve.runtime.core.tensors import TensorSpec
from opserve.service.protocol.pictures import read_picture
from tests.pictures import file_of, noise, saved_forms

pytestmark = pytest.mark.filterwarnings("ignore:::PIL.Image")

ANY_SIZE = TensorSpec("x", "FP32", (-1, -1, -1, -1))
UNCHANGED = {"do_resize": False, "do_rescale": False, "do_normalize": False}


def pixels(file, config=UNCHANGED, spec=ANY_SIZE):
    return read_picture(file, image_settings(config, [spec]))


@pytest.mark.slow
@pytest.mark.parametrize("processor", PROCESSORS)
def test_each_processor_agrees_with_transformers(processor):
    transformers = pytest.importorskip("transformers", reason="needs the exports extra")
    kind = getattr(transformers, f"{processor}ImageProcessorPil")
    changes = [
        {},
        {"size": 97},
        {"size": 384, "resample": 1, "image_mean": [0.1, 0.2, 0.3], "image_std": [0.5, 0.7, 2]},
        {"size": {"shortest_edge": 60}, "crop_pct": 0.9, "resample": 0, "do_rescale": False},
        {"size": 50, "do_center_crop": True, "crop_size": {"height": 53, "width": 31}, "do_normalize": False},
        {"do_resize": False, "do_center_crop": True, "crop_size": 100, "rescale_factor": 0.5},
    ]
    for change in changes:
        reference = kind.from_dict(dict(change))
        old_file = {"feature_extractor_type": f"{processor}FeatureExtractor", **change}
        for picture in (noise(213, 140), noise(75, 301), noise(64, 64)):
            expected = reference(picture, return_tensors="np")["pixel_values"][0]
            for config in (old_file, json.loads(reference.to_json_string())):
                actual = pixels(file_of(picture, "PNG"), config)
                np.testing.assert_allclose(actual, expected, 1e-5, 1e-5, err_msg=str(config))


@pytest.mark.parametrize("form", saved_forms(noise(4, 4)))
def test_pictures_as_people_save_them(form):
    file, expected = saved_forms(noise(37, 22))[form]
    np.testing.assert_array_equal(pixels(file), np.moveaxis(np.asarray(expected), -1, 0))


def test_the_input_sets_layout_channels_type_and_size():
    picture = noise(30, 20)
    file, config = file_of(picture, "PNG"), {"do_rescale": False, "do_normalize": False}
    last = pixels(file, config, TensorSpec("x", "UINT8", (1, 8, 9, 3)))
    np.testing.assert_array_equal(last, np.asarray(picture.resize((9, 8), 2)), strict=True)
    grey = pixels(file, config, TensorSpec("x", "FP16", (-1, 1, 8, 9)))
    np.testing.assert_array_equal(grey, np.float16([picture.convert("L").resize((9, 8), 2)]), strict=True)


def png_header(width, height):
    """A PNG file that declares this size and has no pixels."""
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks
    )


@pytest.mark.parametrize("side", [8193, 10_000, 100_000])
def test_a_huge_picture_is_refused_before_it_is_decoded(side):
    with pytest.raises(TooLargeError, match="67108864 pixels"):
        pixels(png_header(side, side))


def test_a_thin_picture_is_not_blown_up():
    with pytest.raises(InvalidError, match="1x30000 is too narrow"):
        pixels(file_of(Image.new("L", (1, 30_000)), "PNG"), {"image_processor_type": "CLIPImageProcessor"})


@pytest.mark.parametrize("kind", ["GIF", "BMP", "TIFF", "EPS", "ICO", "PPM"])
def test_other_formats_are_refused(kind):
    with pytest.raises(InvalidError, match="not a JPEG, PNG or WebP"):
        pixels(file_of(noise(32, 32), kind))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_truncated_file_is_refused(kind):
    file = file_of(noise(64, 64), kind)
    with pytest.raises(InvalidError, match="damaged"):
        pixels(file[: len(file) // 2])


def test_a_phones_second_frame_is_ignored():
    file = file_of(noise(16, 16), "MPO", save_all=True, append_images=[noise(8, 8)])
    np.testing.assert_array_equal(pixels(file), np.moveaxis(np.asarray(Image.open(io.BytesIO(file))), -1, 0))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"image_processor_type": "DetrImageProcessor"}, "DetrImageProcessor is not supported"),
        ({"image_processor_type": "ViTImageProcessor", "do_pad": True}, "do_pad"),
        ({"image_processor_type": "ViTImageProcessor", "size": 32}, r"\[32, 32\], but input 'x' takes"),
        ({"mean": 0.5}, "no field 'mean'"),
        ({"size": 224}, "needs 'image_mean' and 'image_std'"),
        ({"size": 256, "crop_size": 224}, "shortest_edge"),
        ({"size": {"longest_edge": 224}, "do_normalize": False}, "'size' must be"),
        ({"size": 0}, "size"),
        ({"image_mean": [1, 2], "image_std": 1}, "each of the 3 channels"),
        ({"image_mean": 0, "image_std": [1, 0, 1]}, "must not be 0"),
    ],
)
def test_unclear_settings_are_refused(config, message):
    with pytest.raises(InvalidError, match=message):
        image_settings(config, [TensorSpec("x", "FP32", (-1, 3, 224, 224))])
