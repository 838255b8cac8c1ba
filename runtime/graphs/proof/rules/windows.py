"""Ops on images and signals, which treat their first axis apart and work across the rest."""

import math

import numpy as np

from opserve.runtime.graphs.proof.facts import ONE, Axis, Refusal, Shape, plain
from opserve.runtime.graphs.proof.rules.constants import as_size
from opserve.runtime.graphs.proof.sizes import Size, add, derived, fresh, quotient, varies
from opserve.runtime.graphs.proof.step import LEAK, MICROSOFT, NodeVisit, match, mix, mixed, position, rule


def _image(step: NodeVisit) -> tuple[Axis, Size, list[Size]]:
    """The first input's batch axis, channel count and spatial sizes."""
    batch, *rest = step.axes(0)
    mix(*rest, why="slides a window along the batch axis")
    sizes = [axis.size for axis in rest]
    return batch, sizes.pop(-1 if step.attr("channels_last") else 0), sizes


def _result(step: NodeVisit, batch: Axis, channels: Size, sizes: list[Size]) -> Shape:
    return (batch, *(plain(*sizes, channels) if step.attr("channels_last") else plain(channels, *sizes)))


def _slid(step: NodeVisit, sizes: list[Size], kernel: list[Size]) -> list[Size]:
    rank = len(sizes)
    strides, dilations = step.attr("strides") or [1] * rank, step.attr("dilations") or [1] * rank
    pads, mode = step.attr("pads") or [0] * 2 * rank, step.attr("auto_pad") or "NOTSET"
    result: list[Size] = []
    for at, (size, width) in enumerate(zip(sizes, kernel, strict=True)):
        if not isinstance(width, int):
            result.append(fresh(size))
            continue
        reach, stride = (width - 1) * dilations[at] + 1, strides[at]
        before, after = (pads[at], pads[at + rank]) if mode == "NOTSET" else (0, 0)
        slack = -1 if mode.startswith("SAME") else before + after - reach
        if mode.startswith("SAME") and "Pool" in step.op and dilations[at] != 1:
            result.append(fresh(size))
        elif stride == 1 and slack == -1:
            result.append(size)
        elif not isinstance(size, int) or size + slack < 0:
            result.append(derived("slide", size, slack, stride, before, step.attr("ceil_mode", 0)))
        elif step.attr("ceil_mode"):
            last = math.ceil((size + slack) / stride)
            result.append(last + (last * stride < size + before))
        else:
            result.append((size + slack) // stride + 1)
    return result


@rule("Conv ConvInteger QLinearConv")
@rule("FusedConv QLinearConv", MICROSOFT)
def convolution(step: NodeVisit) -> list[Shape]:
    batch, _, sizes = _image(step)
    filters, _, *kernel = (axis.size for axis in step.peek(3 if step.op == "QLinearConv" else 1).shape)
    result = _result(step, batch, filters, _slid(step, sizes, kernel))
    if step.op == "FusedConv" and step.has(3):
        result = tuple(map(match, result, step.axes(3)))
    return [result]


@rule("ConvTranspose")
def transposed_convolution(step: NodeVisit) -> list[Shape]:
    batch, _, sizes = _image(step)
    _, filters, *kernel = (axis.size for axis in step.peek(1).shape)
    rank = len(sizes)
    strides, dilations = step.attr("strides") or [1] * rank, step.attr("dilations") or [1] * rank
    pads, extra = step.attr("pads") or [0] * 2 * rank, step.attr("output_padding") or [0] * rank
    explicit = step.attr("auto_pad", "NOTSET") == "NOTSET" and not step.attr("output_shape")
    grown: list[Size] = []
    for at, (size, width) in enumerate(zip(sizes, kernel, strict=True)):
        if explicit and isinstance(width, int):
            margin = (width - 1) * dilations[at] + 1 + extra[at] - pads[at] - pads[at + rank] - strides[at]
            grown.append(as_size(add(size * strides[at], margin)))
        else:
            grown.append(fresh(size))
    return [_result(step, batch, filters * step.attr("group", 1), grown)]


@rule("MaxPool AveragePool LpPool")
@rule("QLinearAveragePool", MICROSOFT)
def pool(step: NodeVisit) -> list[Shape]:
    if step.wants(1):
        raise Refusal("returns indices that count from the start of the batch")
    batch, channels, sizes = _image(step)
    return [_result(step, batch, channels, _slid(step, sizes, step.attr("kernel_shape")))]


@rule("GlobalAveragePool GlobalMaxPool GlobalLpPool")
@rule("QLinearGlobalAveragePool", MICROSOFT)
def global_pool(step: NodeVisit) -> list[Shape]:
    batch, channels, sizes = _image(step)
    return [_result(step, batch, channels, [1] * len(sizes))]


@rule("DepthToSpace SpaceToDepth")
def regroup_pixels(step: NodeVisit) -> list[Shape]:
    batch, channels, sizes = _image(step)
    block = step.attr("blocksize")
    if step.op == "DepthToSpace":
        return [_result(step, batch, quotient(channels, block**2), [size * block for size in sizes])]
    return [_result(step, batch, channels * block**2, [quotient(size, block) for size in sizes])]


@rule("GridSample")
@rule("GridSample", MICROSOFT)
def grid_sample(step: NodeVisit) -> list[Shape]:
    batch, channels, _ = _image(step)
    grid = step.axes(1)
    mix(grid[-1])
    return [(match(batch, grid[0]), Axis(channels), *grid[1:-1])]


@rule("Resize Upsample")
def resize(step: NodeVisit) -> list[Shape]:
    axes = list(step.axes(0))
    named = [position(axis, len(axes)) for axis in step.attr("axes") or range(len(axes))]
    # These modes shift or crop even an axis that keeps its size.
    if step.attr("coordinate_transformation_mode") in ("tf_crop_and_resize", "tf_half_pixel_for_nn"):
        axes = list(_unshifted(step, axes, named))
    by_size = step.has(3) and step.peek(3).shape[0].size != 0
    wanted = step.sizes(3) if by_size else step.listed("scales", 1 if step.opset < 11 else 2) or []
    exact = step.attr("keep_aspect_ratio_policy", "stretch") == "stretch" or not by_size
    if step.attr("mode", "nearest") != "nearest":
        # Kernels also interpolate along an axis that keeps its size. The neighbour's weight is zero, but
        # zero times NaN is NaN. Only the first axis of a batch of images is looped over on every device.
        mix(*axes[1 if len(axes) >= 4 else 0 :], why="interpolates along the batch axis, which spreads NaN")
    for index, value in zip(named, wanted, strict=True):
        size = axes[index].size
        if exact and value == (size if by_size else 1):
            continue
        mix(axes[index], why="resizes the batch axis")
        if varies(value):
            raise Refusal(LEAK)
        axes[index] = Axis(fresh(size) if not exact else as_size(value) if by_size else _scaled(size, value))
    return [tuple(axes)]


def _unshifted(step: NodeVisit, axes: list[Axis], named: list[int]) -> Shape:
    rounds_back = step.attr("mode", "nearest") == "nearest" and step.attr("nearest_mode") == "floor"
    if rounds_back and step.attr("coordinate_transformation_mode") == "tf_half_pixel_for_nn":
        return tuple(axes)
    return tuple(mixed(axis)[0] if at in named else axis for at, axis in enumerate(axes))


def _scaled(size: Size, scale: Size | float) -> Size:
    if isinstance(scale, int):
        return size * scale
    if isinstance(scale, float) and isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    return derived("scale", size, scale)


@rule("STFT")
def short_time_fourier(step: NodeVisit) -> list[Shape]:
    batch, _, _ = _image(step)
    return [(batch, *plain(fresh(), fresh(), 2))]


@rule("DFT")
def fourier(step: NodeVisit) -> list[Shape]:
    axes = list(step.axes(0))
    (named,) = (step.has(2) and step.constants("axis", 2)) or [
        step.attr("axis", 1 if step.opset < 20 else -2)
    ]
    index = position(named, len(axes))
    mix(axes[index], axes[-1])
    axes[index], axes[-1] = Axis(fresh()), Axis(fresh() if step.attr("inverse") else 2)
    return [tuple(axes)]


@rule("LSTM GRU RNN")
def recurrent(step: NodeVisit) -> list[Shape]:
    batch_first = step.attr("layout", 0)
    first, second, features = step.axes(0)
    batch, time = (first, second) if batch_first else (second, first)
    mix(time, features, why="runs its recurrence along the batch axis")
    if step.has(4):
        batch = match(batch, *step.axes(4))
    for index in (5, 6):
        if step.has(index):
            state = list(step.axes(index))
            batch = match(batch, state.pop(0 if batch_first else 1))
            mix(*state)
    directions = Axis(2) if step.attr("direction") == "bidirectional" else ONE
    time, hidden = Axis(time.size), Axis(step.attr("hidden_size") or step.peek(2).shape[-1].size)
    if batch_first:
        return [(batch, time, directions, hidden), *[(batch, directions, hidden)] * 2]
    return [(time, directions, batch, hidden), *[(directions, batch, hidden)] * 2]


@rule("ReverseSequence")
def reverse_sequence(step: NodeVisit) -> list[Shape]:
    axes = list(step.axes(0))
    batch, time = step.attr("batch_axis", 1), step.attr("time_axis", 0)
    axes[batch], (axes[time],) = match(axes[batch], *step.axes(1)), mixed(axes[time])
    return [tuple(axes)]
