"""How a picture becomes a model's input, read from the fields of a preprocessor_config.json.

The same fields mean different things to different processors of transformers, and each processor has its own
defaults. Only the processors in `PROCESSORS` are accepted, and a test compares each with transformers.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from opserve.runtime.core.casting import narrowed
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.tensors import Array, TensorSpec

_Side = Annotated[int, msgspec.Meta(ge=1, le=8192)]
# One number, a height and a width, or an object that names its sides. With a tuple in this union,
# msgspec 0.23 crashes the garbage collector.
_Size = _Side | list[_Side] | dict[str, _Side | None]
_PerChannel = float | list[float]
HeightWidth = tuple[int, int]

# Pillow numbers its resampling filters from 0 to 5. Bilinear is 2.
_BICUBIC = 3
_TYPE_FIELDS = ("image_processor_type", "feature_extractor_type")
_TYPE_SUFFIX = re.compile(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$")
# From this size on, ConvNeXT's processor stretches a picture instead of cropping it.
_CONVNEXT_STRETCHES_FROM = 384

_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_CLIP = {
    "size": 224,
    "default_to_square": False,
    "resample": _BICUBIC,
    "do_center_crop": True,
    "crop_size": 224,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_MOBILENET = _HALVES | {"size": 256, "default_to_square": False, "do_center_crop": True, "crop_size": 224}
# Each processor's defaults, where they differ from those of `_Fields`.
PROCESSORS: dict[str, Mapping[str, Any]] = {
    "Beit": _HALVES | {"size": 224, "resample": _BICUBIC, "crop_size": 224},
    "Bit": _CLIP,
    "CLIP": _CLIP,
    "ConvNext": _HALVES | {"size": 384, "default_to_square": False, "resample": _BICUBIC, "crop_pct": 0.875},
    "DeiT": _HALVES | {"size": 256, "resample": _BICUBIC, "do_center_crop": True, "crop_size": 224},
    "MobileNetV1": _MOBILENET,
    "MobileNetV2": _MOBILENET,
    "Siglip": _HALVES | {"size": [224, 224], "default_to_square": False, "resample": _BICUBIC},
    "ViT": _HALVES | {"size": 224},
}


class _Fields(msgspec.Struct):
    do_resize: bool = True
    size: _Size | None = None
    # Whether a `size` of one number is a square, rather than the shorter side.
    default_to_square: bool = True
    resample: Literal[0, 1, 2, 3, 4, 5] = 2
    crop_pct: Annotated[float, msgspec.Meta(ge=0.1, le=2)] | None = None
    do_center_crop: bool = False
    crop_size: _Size | None = None
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: _PerChannel | None = None
    image_std: _PerChannel | None = None
    # Pictures are always converted, as transformers' pipelines do.
    do_convert_rgb: bool = True
    do_pad: Literal[False] = False
    use_square_size: Literal[False] = False


class ImageSettings(msgspec.Struct, frozen=True, kw_only=True):
    """How a decoded picture becomes a row of the input named `input`, in the order of the fields."""

    input: str
    # A height and width to stretch to, the length to give the shorter side, or None to keep the size.
    resize: HeightWidth | int | None
    # One of Pillow's resampling filters.
    resample: int
    # These are cut from the centre, one after the other.
    crops: tuple[HeightWidth, ...]
    # For each channel, the model's value for each of a pixel's 256 levels.
    levels: Array
    has_channels_first: bool

    @property
    def final_size(self) -> HeightWidth | None:
        """The size of every prepared picture, unless that depends on the picture."""
        return self.crops[-1] if self.crops else self.resize if isinstance(self.resize, tuple) else None


def check_image_fields(config: Mapping[str, Any]) -> None:
    """Refuses a misspelt field. A file that names its processor may hold more, as real ones do."""
    known = (*_Fields.__struct_fields__, *_TYPE_FIELDS)
    if not any(map(config.get, _TYPE_FIELDS)) and (unknown := sorted(config.keys() - known)):
        raise InvalidError(f"'image' has no field '{unknown[0][:64]}'; it takes {', '.join(known)}")


def image_settings(config: Mapping[str, Any], inputs: Sequence[TensorSpec]) -> ImageSettings:
    """The settings that `config` describes for a model with these inputs."""
    check_image_fields(config)
    required = [spec for spec in inputs if not spec.optional]
    if len(required) != 1:
        raise InvalidError(f"pictures need a model with one input; this one has {len(required)}")
    (spec,) = required
    has_channels_first, channels, model_size = _axes_of(spec)
    given = {field: value for field, value in config.items() if value is not None}
    defaults = _defaults(given, model_size)
    try:
        fields = msgspec.convert({**defaults, **given}, _Fields)
    except msgspec.ValidationError as error:
        raise InvalidError(f"the image settings are not valid: {error}") from None
    resize, crops = _resize(fields) if fields.do_resize else None, []
    if resize and "crop_pct" in defaults and fields.crop_pct:
        if not isinstance(resize, int):
            raise InvalidError("with 'crop_pct', the image's 'size' must be one number or a 'shortest_edge'")
        square = (resize, resize)
        is_cropped = resize < _CONVNEXT_STRETCHES_FROM or not any(map(given.get, _TYPE_FIELDS))
        resize, crops = (max(1, int(resize / fields.crop_pct)), [square]) if is_cropped else (square, [])
    if fields.do_center_crop:
        crops.append(_height_width("crop_size", fields.crop_size))
    settings = ImageSettings(
        input=spec.name,
        resize=resize,
        resample=fields.resample,
        crops=tuple(crops),
        levels=_levels(fields, spec, channels),
        has_channels_first=has_channels_first,
    )
    size = settings.final_size
    if size and not TensorSpec("", "", model_size).accepts(size):
        raise InvalidError(
            f"the image settings give a height and width of {list(size)}, "
            f"but input '{spec.name}' takes {list(model_size)}"
        )
    return settings


def _axes_of(spec: TensorSpec) -> tuple[bool, int, HeightWidth]:
    """Whether the channels come first, their number, and the height and width. -1 is a variable size."""
    if spec.shape is not None and len(spec.shape) == 4 and spec.datatype != "BYTES":
        _, first, second, third = spec.shape
        if third in (1, 3) and first not in (1, 3):
            return False, third, (first, second)
        if first in (1, 3, -1):
            return True, 1 if first == 1 else 3, (second, third)
    raise InvalidError(
        f"input '{spec.name}' has shape {list(spec.shape or ())}; "
        "pictures need [batch, channels, height, width] or [batch, height, width, channels], "
        "with 1 or 3 channels"
    )


def _defaults(given: Mapping[str, Any], model_size: HeightWidth) -> Mapping[str, Any]:
    if named := next(filter(None, map(given.get, _TYPE_FIELDS)), None):
        if defaults := PROCESSORS.get(_TYPE_SUFFIX.sub("", str(named))):
            return defaults
        raise InvalidError(
            f"the image processor {str(named)[:64]} is not supported; "
            f"the supported ones are {', '.join(PROCESSORS)}. Send tensors instead"
        )
    if "crop_pct" in given:
        size = {"size": model_size[0]} if model_size[0] > 0 else {}
        return size | {"default_to_square": False, "resample": _BICUBIC, "crop_pct": None}
    is_cropped = given.get("do_center_crop", "crop_size" in given)
    if is_cropped and isinstance(given.get("size"), int) and "default_to_square" not in given:
        raise InvalidError(
            "before a crop, an image 'size' of one number may mean a square or the shorter side; "
            'write {"shortest_edge": N} or {"height": N, "width": N}'
        )
    return {
        "do_center_crop": is_cropped,
        "size": None if is_cropped or -1 in model_size else list(model_size),
    }


def _resize(fields: _Fields) -> HeightWidth | int:
    size = fields.size
    if isinstance(size, int) and not fields.default_to_square:
        return size
    if isinstance(size, dict) and (side := size.get("shortest_edge")) and sum(map(bool, size.values())) == 1:
        return side
    return _height_width("size", size, ', {"shortest_edge": N}')


def _height_width(field: str, size: _Size | None, other_forms: str = "") -> HeightWidth:
    match {side: each for side, each in size.items() if each} if isinstance(size, dict) else size:
        case int(side):
            return side, side
        case [height, width]:
            return height, width
        case {"height": height, "width": width, **rest} if not rest:
            return height, width
    raise InvalidError(
        f"the image's '{field}' must be a number{other_forms} or " + '{"height": N, "width": N}'
    )


def _levels(fields: _Fields, spec: TensorSpec, channels: int) -> Array:
    levels = np.tile(np.arange(256.0), (channels, 1)) * (fields.rescale_factor if fields.do_rescale else 1)
    if fields.do_normalize:
        if fields.image_mean is None or fields.image_std is None:
            raise InvalidError("'image' needs 'image_mean' and 'image_std', or 'do_normalize' set to false")
        mean, deviation = (np.reshape(each, (-1, 1)) for each in (fields.image_mean, fields.image_std))
        if not {len(mean), len(deviation)} <= {1, channels} or not deviation.all():
            raise InvalidError(
                f"'image_mean' and 'image_std' need one number, or one for each of the {channels} channels, "
                "and 'image_std' must not be 0"
            )
        levels = (levels - mean) / deviation
    try:
        return narrowed(spec.name, spec.datatype, levels.ravel()).reshape(levels.shape)
    except InvalidError as error:
        raise InvalidError(
            f"{error}. For unscaled pixels, set 'do_rescale' and 'do_normalize' to false"
        ) from None
