"""Real pictures: the two 640x427 photographs that come with scikit-learn, and crops of them."""

from functools import cache

import numpy as np
from PIL import Image

SIDE = 224
IMAGENET_MEAN, IMAGENET_DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


@cache
def _originals() -> list[Image.Image]:
    from sklearn.datasets import load_sample_images

    return list(map(Image.fromarray, load_sample_images().images))


def crop(random: np.random.Generator, size: tuple[int, int], fresh: bool = False) -> Image.Image:
    """A part of a photograph, scaled to `size`. A fresh one is mirrored, so it is like no other."""
    original = _originals()[random.integers(len(_originals()))]
    height = random.uniform(0.4, 0.99) * original.height
    width = height * size[0] / size[1]
    left, top = random.uniform(0, original.width - width), random.uniform(0, original.height - height)
    part = original.resize(size, Image.Resampling.BICUBIC, (left, top, left + width, top + height))
    return part.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if fresh else part


def pixels_of(picture: Image.Image) -> np.ndarray:
    scaled = (np.asarray(picture, np.float32) / 255 - IMAGENET_MEAN) / IMAGENET_DEVIATION
    return np.ascontiguousarray(scaled.transpose(2, 0, 1)[None])


def photograph(name: str, random: np.random.Generator, fresh: bool = False) -> dict[str, np.ndarray]:
    return {name: pixels_of(crop(random, (SIDE, SIDE), fresh))}
