"""Computes (x * scale - mean) / deviation in a graph, to the precision of the model's own datatype.

The nodes compute (x - centre) * factor. Subtracting first keeps the digits in which a value differs from a
large mean. The centre is subtracted in two parts, since one float may be too coarse to hold it.
"""

from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.tensors import DTYPES, FLOATS, Array
from opserve.runtime.core.variants import InputSteps
from opserve.runtime.graphs.basics.builder import Builder
from opserve.runtime.graphs.basics.shapes import onnx_type

_EXACT_IN_FP32 = ("BOOL", "UINT8", "INT8", "UINT16", "INT16", "FP16", "BF16", "FP32")
_BEYOND_FP64 = ("INT64", "UINT64")
# Constants within this factor of 1 neither overflow nor lose digits in FP32.
_FP32_RANGE = 2**60


def cast(builder: Builder, tensor: str, datatype: str, wanted: str) -> str:
    return tensor if datatype == wanted else builder.add("Cast", tensor, to=onnx_type(wanted))


def needs_floats(model_type: str) -> InvalidError:
    return InvalidError(f"the model takes {model_type}; scale, mean and deviation need a float type")


class Normalization:
    """The formula for one input.

    `working_type` is the datatype of its result, which is FP64 only where FP32 would lose digits.
    """

    def __init__(self, steps: InputSteps, client_type: str, model_type: str) -> None:
        given = [
            each if isinstance(each, list) else [each] for each in (steps.scale, steps.mean, steps.deviation)
        ]
        self.channels = max(map(len, given))
        if any(len(each) not in (1, self.channels) for each in given):
            lengths = ", ".join(str(len(each)) for each in given)
            raise InvalidError(
                f"scale, mean and deviation have {lengths} values; each needs 1, or 1 per channel"
            )
        self._centres: list[Fraction] = []
        self._factors: list[Fraction] = []
        # A channel whose scale is 0 has no centre. Its result is this constant.
        self._offsets: list[Fraction] = []
        for channel in range(self.channels):
            scale, mean, deviation = (Fraction(each[channel % len(each)]) for each in given)
            self._centres.append(mean / scale if scale else Fraction())
            self._factors.append(scale / deviation)
            self._offsets.append(Fraction() if scale else -mean / deviation)
        self._client_type = client_type
        self.is_needed = any(self._centres) or any(each != 1 for each in self._factors)
        self.working_type = self._choose_type(model_type) if self.is_needed else model_type

    def add_to(self, builder: Builder, tensor: str, along_channels: Callable[[Array], Array]) -> str:
        """`along_channels` shapes one number for each channel so that it broadcasts against `tensor`."""
        if not self.is_needed:
            return cast(builder, tensor, self._client_type, self.working_type)

        def apply(op_type: str, operand: str, numbers: Sequence[Fraction], neutral: int) -> str:
            array = self._rounded(numbers)
            if (array == neutral).all():
                return operand
            return builder.add(op_type, operand, builder.constant(along_channels(array)))

        coarse = [Fraction(each) for each in self._rounded(self._centres).tolist()]
        fine = [centre - part for centre, part in zip(self._centres, coarse, strict=True)]
        low_bits = None
        if self._client_type in _BEYOND_FP64 and any(self._centres):
            tensor, low_bits = _split(builder, tensor, self._client_type)
        tensor = apply("Sub", cast(builder, tensor, self._client_type, self.working_type), coarse, 0)
        if low_bits:
            tensor = builder.add("Add", tensor, cast(builder, low_bits, self._client_type, self.working_type))
        tensor = apply("Mul", apply("Sub", tensor, fine, 0), self._factors, 1)
        return apply("Add", tensor, self._offsets, 0)

    def _choose_type(self, model_type: str) -> str:
        if model_type not in FLOATS:
            raise needs_floats(model_type)
        sizes = [abs(each) for each in (*self._centres, *self._factors, *self._offsets) if each]
        if any(size > 2**1023 for size in sizes):
            raise InvalidError("scale, mean and deviation are so far apart that their ratios overflow FP64")
        is_moderate = all(1 / _FP32_RANGE < size < _FP32_RANGE for size in sizes)
        is_enough = is_moderate and self._client_type in _EXACT_IN_FP32 and model_type != "FP64"
        return "FP32" if is_enough else "FP64"

    def _rounded(self, numbers: Sequence[Fraction]) -> Array:
        return np.array([float(each) for each in numbers], DTYPES[self.working_type])


def _split(builder: Builder, tensor: str, datatype: str) -> tuple[str, str]:
    """Two integers that add up to a 64-bit one, such as a time in nanoseconds. FP64 holds each exactly."""
    unit = builder.constant(np.array(1 << 11, DTYPES[datatype]))
    high_bits = builder.add("Mul", builder.add("Div", tensor, unit), unit)
    return high_bits, builder.add("Sub", tensor, high_bits)
