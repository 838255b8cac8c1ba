import itertools
import math
import re
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opserve.runtime.core.errors import InvalidError, TooLargeError
from opserve.runtime.core.tensors import DTYPES
from opserve.runtime.layouts.conversion import convert, parse_conversion

FAMILIES = [
    ["NCHW", "NHWC", "NCHWc4", "NCHWc8", "NCHWc32", "NCHWc64", "CHWNc4", "NHCWc4"],
    [
        *("KCRS", "KRSC", "KCRSc4", "KCRSc32", "KCRSc64", "CRSKc4", "KRSCk4", "KRSCk4c4"),
        *("KCRSk4c4", "KCRSc4k4", "KCRSc8k8", "KRSCk8"),
    ],
    ["GKCRS", "GKCRSc4", "GKRSCk4", "GKRSCk4c4", "GKCRSk4c4", "GKCRSc4k4", "GKCRSc8k8"],
    ["C11RS", "C1RSc4", "C11RSc4", "C11RSc8"],
]
NUMERIC = [name for name in DTYPES if name != "BYTES"]


def place(layout, index):
    """Where one value lies: the reference, which takes indices apart digit by digit."""
    rest, position = dict(index), []
    for token in reversed(re.findall(r"[a-z]\d+|.", layout)):
        if token.islower():
            rest[token[0].upper()], digit = divmod(rest[token[0].upper()], int(token[1:]))
        else:
            digit = rest.get(token, 0)
        position.insert(0, digit)
    return tuple(position)


def laid_out(layout, values, names, filler=0, align=None):
    ends = {}
    for name, size in zip(names, values.shape, strict=True):
        block = math.prod(map(int, re.findall(rf"{name.lower()}(\d+)", layout)))
        ends[name] = next(
            n - 1 for n in itertools.count(size) if n % block == 0 and n % (align or {}).get(name, 1) == 0
        )
    result = np.full([last + 1 for last in place(layout, ends)], filler, values.dtype)
    result[place(layout, dict(zip(names, np.indices(values.shape), strict=True)))] = values
    return result


def nibbles(values):
    bits = values.view(np.uint8)
    return (bits[..., 0::2] % 16 + bits[..., 1::2] % 16 * 16).view(values.dtype)


def reformat(array, source, target, record=None, **parameters):
    return convert(array, parse_conversion({"from": source, "to": target, **parameters}), record)


def real_sizes(names, shape):
    sizes = dict(zip(names, shape, strict=True))
    return {"channels": sizes.get("C"), "filters": sizes.get("K")}


def same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.flags.c_contiguous and actual.tobytes() == expected.tobytes()


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family[0])
def test_every_pair_of_the_31_formats(family):
    assert len({name for each in FAMILIES for name in each}) == 31
    names = family[0].replace("1", "")
    for channels, filters in ((3, 5), (70, 16)):
        shape = [{"C": channels, "K": filters, "S": 3, "W": 3}.get(name, 2) for name in names]
        values = np.arange(1, math.prod(shape) + 1, dtype=np.int32).reshape(shape)
        for source, target in itertools.product(family, repeat=2):
            stored = laid_out(source, values, names, filler=-1)
            same(
                reformat(stored, source, target, **real_sizes(names, shape)), laid_out(target, values, names)
            )


@st.composite
def layouts(draw, names):
    tokens = list(draw(st.permutations(names)))
    for name in draw(st.lists(st.sampled_from("CK"), max_size=3)):
        where = draw(st.integers(tokens.index(name) + 1, len(tokens)))
        tokens.insert(where, f"{name.lower()}{draw(st.sampled_from([1, 2, 3, 4, 6, 8]))}")
    return "".join(tokens)


@settings(max_examples=400, deadline=None)
@given(
    source=layouts("KCRS"),
    target=layouts("KCRS"),
    shape=st.tuples(st.integers(1, 20), st.integers(1, 40), st.integers(1, 9), st.integers(1, 9)),
    datatype=st.sampled_from(NUMERIC),
    align=st.dictionaries(st.sampled_from("CK"), st.integers(1, 8)),
    zero_point=st.integers(0, 1),
)
def test_any_blocks_agree_with_the_reference_and_round_trip(
    source, target, shape, datatype, align, zero_point
):
    values = np.random.default_rng(0).integers(0, 2 if datatype == "BOOL" else 99, shape)
    values = values.astype(DTYPES[datatype])
    stored, sizes = laid_out(source, values, "KCRS", 1 - zero_point), real_sizes("KCRS", shape)
    result = reformat(stored, source, target, align=align, zero_point=zero_point, **sizes)
    same(result, laid_out(target, values, "KCRS", zero_point, align))
    same(reformat(result, target, source, zero_point=1 - zero_point, **sizes), stored)


@settings(max_examples=200, deadline=None)
@given(
    pair=st.tuples(*[st.sampled_from([*FAMILIES[0], "NCHWc6", "NCHWc2"])] * 2),
    shape=st.tuples(st.integers(1, 3), st.integers(1, 70), st.integers(1, 3), st.sampled_from([2, 4])),
    lowest=st.sampled_from([0, -8]),
    offset=st.integers(0, 15),
)
def test_four_bit_values(pair, shape, lowest, offset):
    values = np.random.default_rng(0).integers(lowest, lowest + 16, shape).astype("i1" if lowest else "u1")
    stored = nibbles(laid_out(pair[0], values, "NCHW", 5, {"C": 2 if pair[0] == "NHWC" else 1}))
    expected = laid_out(pair[1], values, "NCHW", lowest + offset, {"C": 2 if pair[1] == "NHWC" else 1})
    same(reformat(stored, *pair, bits=4, channels=shape[1], zero_point=lowest + offset), nibbles(expected))


@pytest.mark.parametrize(
    ("source", "target", "shape", "extra", "result", "steps"),
    [
        ("NHWC", "NCHWc64", (16, 128, 7, 7), {}, (16, 2, 7, 7, 64), "Reshape Transpose"),
        ("GKCRS", "GKCRSk4c4", (8, 16, 16, 3, 3), {}, (8, 4, 4, 3, 3, 4, 4), "Reshape Transpose"),
        ("NCHW", "NCHWc4", (16, 3, 224, 224), {}, (16, 1, 224, 224, 4), "Pad Reshape Transpose"),
        ("KCRS", "KCRSc64", (32, 32, 3, 3), {"K": 64}, (64, 1, 3, 3, 64), "Pad Reshape Transpose"),
        *(
            ("NCHWc4", "NCHWc32", (n, 22, 5, 5), {}, (n, 1, 5, 5, 32), "Pad Reshape Transpose Reshape")
            for n in (11, 16, 21)
        ),
        ("NCHWc64", "NCHW", (16, 18, 9, 9), {}, (16, 18, 9, 9), "Slice Transpose Reshape"),
        ("NCHW", "NHWC", (2, 3, 200, 200), {}, (2, 200, 200, 3), "Transpose"),
        ("NHWC", "NCHW", (2, 1, 4, 4), {}, (2, 1, 4, 4), "Reshape"),
        ("NCHWc4", "NCHWc4", (2, 8, 4, 4), {}, (2, 2, 4, 4, 4), ""),
    ],
)
def test_examples_take_no_needless_step(source, target, shape, extra, result, steps):
    names = "NCHW" if "N" in source else source
    values = np.random.default_rng(0).random(shape, np.float32)
    taken = []
    sizes = real_sizes(names, shape)
    array = reformat(
        laid_out(source, values, names), source, target, lambda op, _: taken.append(op), align=extra, **sizes
    )
    assert (array.shape, taken) == (result, steps.split())
    same(array, laid_out(target, values, names, align=extra))


def test_94_four_bit_channels_move_as_whole_bytes():
    values = np.random.default_rng(0).integers(0, 16, (16, 94, 7, 7), np.uint8)
    stored, taken = nibbles(laid_out("NCHWc4", values, "NCHW", 9)), []
    result = reformat(stored, "NCHWc4", "NCHWc64", lambda op, _: taken.append(op), bits=4, channels=94)
    same(result, nibbles(laid_out("NCHWc64", values, "NCHW")))
    assert result.shape == (16, 2, 7, 7, 32) and "Unpack" not in taken


@pytest.mark.parametrize("align", [64, "64", "K=64", {"K": 64}])
def test_the_forms_of_align(align):
    assert reformat(np.ones((32, 32, 3, 3)), "KCRS", "KCRSc64", align=align).shape == (64, 1, 3, 3, 64)


def test_without_channels_padding_is_kept_and_empty_batches_pass():
    assert reformat(np.ones((0, 2, 3, 3, 4)), "NCHWc4", "NHWC").shape == (0, 3, 3, 8)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"to": "KCRS"}, "only NCHW has H, N, W and only KCRS has K, R, S"),
        ({"to": "NCHW4"}, "not a layout"),
        ({"to": "NCHWc0"}, "not a layout"),
        ({"to": "NCCHW"}, "axis C once"),
        ({"to": "NCHWk4"}, "axis K once"),
        ({"to": "Nc4CHW"}, "before any block"),
        ({"to": "NCHWc999999"}, "block of more than"),
        ({"to": None}, r"\$\.to"),
        ({"from": "NCHWc4"}, "has 5 dimensions"),
        ({"from": "NCHc4", "to": "NCH"}, "size 4 in dimension 3"),
        ({"channels": 4}, "holds 3 along C"),
        ({"channels": 0}, "channels"),
        ({"channels": True}, "channels"),
        ({"filters": 1}, "holds none along K"),
        ({"bits": 3}, "only packed form"),
        ({"bits": 4, "zero_point": 16}, "4-bit UINT8 cannot hold"),
        ({"bits": 4, "to": "NCWH"}, "packed in pairs"),
        ({"zero_point": -1}, "cannot hold"),
        ({"zero_point": 0.5}, "cannot hold"),
        ({"zero_point": math.nan}, "cannot hold"),
        ({"align": "K=4"}, "axis K"),
        ({"align": "wide"}, "expected a number"),
        ({"align": 0}, "from 1 to"),
    ],
)
def test_impossible_conversions_say_why(parameters, message):
    with pytest.raises(InvalidError, match=message):
        convert(
            np.ones((1, 3, 5, 5), np.uint8), parse_conversion({"from": "NCHW", "to": "NHWC", **parameters})
        )


def test_strings_and_huge_results_are_refused():
    with pytest.raises(InvalidError, match="BYTES"):
        reformat(np.array([["a"]], object), "NC", "CN")
    with pytest.raises(TooLargeError):
        reformat(np.ones((1, 1, 256, 256), np.float32), "NCHW", "NCHWc65536")


def test_the_http_process_can_import_it_without_the_engine():
    modules = (
        "opserve.runtime.layouts.conversion, opserve.runtime.core.variants, opserve.runtime.profiling.drawing"
    )
    code = f"import sys, {modules}; print(sorted({{'onnx', 'onnxruntime'}} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
