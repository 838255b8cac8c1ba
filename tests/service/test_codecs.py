"""Seeded properties of the codecs. The reference is Python's own `json`, `struct` and numbers."""

import gzip
import json
import math
import random
import struct
import zlib

import ml_dtypes
import numpy as np
import pytest

from opserve.runtime.core.errors import InvalidError, TooLargeError
from opserve.runtime.core.tensors import Tensor
from opserve.service.http import compression, cutouts, decoding, encoding
from opserve.service.protocol import json_text, reading, writing
from opserve.service.protocol.request import InferRequest

FORMATS = {"BOOL": "?", "FP16": "e", "BF16": "f", "FP32": "f", "FP64": "d", "BYTES": ""} | {
    f"{sign}INT{bits}": code.upper() if sign else code
    for sign in ("", "U")
    for bits, code in ((8, "b"), (16, "h"), (32, "i"), (64, "q"))
}
WORDS = [
    "",
    "a",
    "NaN",
    "-Infinity",
    ",",
    "[",
    "],[",
    '"',
    "\\",
    '\\"',
    '",',
    "{",
    "\0",
    "日本語",
    "😀",
    "\n",
    "true",
]


@pytest.fixture(params=["short", "whole", "in pieces"], autouse=True)
def sizes(request, monkeypatch):
    """With tiny thresholds, small requests take the way of large ones, with a boundary at every place."""
    if request.param != "short":
        monkeypatch.setattr(decoding, "_decode_short", lambda _: None)
    if request.param == "in pieces":
        monkeypatch.setattr(json_text, "PIECE_BYTES", 5)
        monkeypatch.setattr(reading, "PIECE_BYTES", 5)
        monkeypatch.setattr(writing, "_PIECE_ELEMENTS", 3)
        monkeypatch.setattr(decoding, "MAX_OUTLINE_BYTES", 100)
        monkeypatch.setattr(decoding, "_LONG_BYTES", 0)
        monkeypatch.setattr(cutouts, "_WORTHWHILE_BYTES", 1)


def integer_range(datatype):
    bits = 8 * struct.calcsize(FORMATS[datatype])
    return (0, 2**bits - 1) if datatype.startswith("U") else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def element(rng, datatype):
    if datatype == "BYTES":
        return "".join(rng.choices(WORDS, k=rng.randrange(4)))
    if datatype == "BOOL":
        return rng.random() < 0.5
    if "INT" in datatype:
        lowest, highest = integer_range(datatype)
        return rng.choice([lowest, highest, 0, 10, min(highest, 2**53 + 1), rng.randint(lowest, highest)])
    bits = (
        bytes(2) + rng.randbytes(2)
        if datatype == "BF16"
        else rng.randbytes(struct.calcsize(FORMATS[datatype]))
    )
    (drawn,) = struct.unpack(f"<{FORMATS[datatype]}", bits)
    return rng.choice([math.nan, math.inf, -math.inf, -0.0, 3, *[math.nan if drawn != drawn else drawn] * 9])


def packed(datatype, elements):
    if datatype == "BYTES":
        return b"".join(struct.pack("<I", len(each.encode())) + each.encode() for each in elements)
    if datatype == "BF16":
        return np.array(elements, np.float64).astype(ml_dtypes.bfloat16).tobytes()
    return struct.pack(f"<{len(elements)}{FORMATS[datatype]}", *elements)


def random_tensor(rng, datatype, sizes=(0, 1, 1, 2, 2, 3, 4)):
    shape = tuple(rng.choices(sizes, k=rng.randrange(5)))
    return shape, [element(rng, datatype) for _ in range(math.prod(shape))]


def nested(elements, shape):
    return np.array(elements, object).reshape(shape or (1,)).tolist()


def written(rng, value, datatype):
    """JSON with whitespace anywhere, and whole numbers in the ways that they get written."""

    def space():
        return rng.choice(["", "", "", " ", "\r\n\t", " " * 9])

    if isinstance(value, list):
        return f"[{space()}{','.join(space() + written(rng, each, datatype) + space() for each in value)}]"
    if "INT" in datatype:
        return rng.choice([f"{value}"] * 4 + [f"{value}.0", f"{value}.0", f"{value}.00", f"{value}e0"])
    return json.dumps(value, ensure_ascii=rng.random() < 0.5)


def decoded(datatype, shape, text):
    body = f'{{"inputs":[{{"data":{text},"name":"NaN","datatype":"{datatype}","shape":{list(shape)}}}]}}'
    (tensor,) = decoding.decode(body.encode(), None, None).inputs
    assert (tensor.name, tensor.datatype, tensor.shape) == ("NaN", datatype, shape)
    return bytes(tensor.data)


@pytest.mark.parametrize("datatype", FORMATS)
def test_reading_agrees_with_the_reference(datatype):
    rng = random.Random(datatype)
    for _ in range(120):
        shape, elements = random_tensor(rng, datatype)
        form = rng.choice([shape, (len(elements),), (*shape[:1], math.prod(shape[1:]))])
        text = written(rng, nested(elements, form), datatype)
        assert decoded(datatype, shape, text) == packed(datatype, elements), text


@pytest.mark.parametrize("datatype", FORMATS)
def test_writing_agrees_with_the_reference(datatype):
    rng = random.Random(datatype)
    for _ in range(120):
        shape, elements = random_tensor(rng, datatype)
        data = packed(datatype, elements)
        text, _ = encoding.encode(InferRequest([], 'a"b'), "m", 3, [Tensor("y", datatype, shape, data)])
        reply = json.loads(text)
        assert packed(datatype, reply["outputs"][0].pop("data")) == data
        described = {"name": "y", "datatype": datatype, "shape": list(shape)}
        assert reply == {"id": 'a"b', "model_name": "m", "model_version": "3", "outputs": [described]}


def lists_in(value):
    return [value, *(inner for each in value for inner in lists_in(each))] if isinstance(value, list) else []


def regular_shape(value):
    """None for ragged nesting."""
    if not isinstance(value, list):
        return ()
    inner = {regular_shape(each) for each in value} or {()}
    return (len(value), *inner.pop()) if len(inner) == 1 and None not in inner else None


@pytest.mark.parametrize("datatype", ["FP32", "INT64", "BOOL", "BYTES"])
def test_ragged_or_miscounted_data_is_refused(datatype):
    rng, refused = random.Random(datatype), 0
    for _ in range(500):
        shape, elements = random_tensor(rng, datatype, sizes=(1, 2, 3))
        data = nested(elements, shape)
        source, target = rng.choices(lists_in(data), k=2)
        place = rng.randrange(len(target))
        match rng.randrange(5):
            case 0:
                target.insert(place, json.loads(json.dumps(source.pop())))
            case 1:
                target[place] = [target[place]]
            case 2:
                target[place] = []
            case 3:
                target.insert(place, [])
            case 4:
                target.append(elements[0])
        found = regular_shape(data)
        if found is None or math.prod(found) != len(elements):
            refused += 1
            with pytest.raises(InvalidError, match="input 'NaN'"):
                decoded(datatype, shape, written(rng, data, datatype))
    assert refused > 300


def test_transposed_nesting_is_refused():
    with pytest.raises(InvalidError, match=r"nested as \[3, 2\]"):
        decoded("FP32", (2, 3), "[[1,2],[3,4],[5,6]]")


@pytest.mark.parametrize("datatype", FORMATS)
def test_what_a_datatype_cannot_hold_is_refused(datatype):
    misfits = ["null", "{}", '{"a":1,"b":2}']
    if "INT" in datatype:
        lowest, highest = integer_range(datatype)
        misfits += [
            lowest - 1,
            highest + 1,
            f"{highest + 1}.0",
            10**30,
            1.5,
            "1.05",
            "1e-400",
            "NaN",
            "Infinity",
            "true",
        ]
    misfits += {
        "BOOL": [2, -1, 0.5],
        "FP16": [65520, "true"],
        "BF16": [3.4e38, -1e39],
        "FP32": [3.5e38, -1e39],
        "FP64": ["1e309", "-1e999", "1NaN", "NaN1"],
        "BYTES": [1, "NaN", "true", '"\\ud800"'],
    }.get(datatype, [])
    filler = '"a"' if datatype == "BYTES" else "1.0"
    for misfit in misfits + ['"1"'] * (datatype != "BYTES"):
        for text in (f"[{misfit},{filler},{filler}]", f"[[{filler}],[{filler}],[{misfit}]]"):
            with pytest.raises(InvalidError):
                decoded(datatype, (3, 1), text)


def test_binary_tensors_keep_their_bytes(monkeypatch):
    monkeypatch.undo()
    rng = random.Random(0)
    for _ in range(100):
        entries, contents = [], []
        for index, datatype in enumerate(rng.choices(list(FORMATS), k=3)):
            shape, elements = random_tensor(rng, datatype)
            contents.append(packed(datatype, elements))
            size = {"binary_data_size": len(contents[-1])}
            entries.append(
                {"name": str(index), "datatype": datatype, "shape": list(shape), "parameters": size}
            )
        text = json.dumps({"inputs": entries, "parameters": {"binary_data_output": True}}).encode()
        request = decoding.decode(text + b"".join(contents), len(text), None)
        reply, tail = encoding.encode(request, "m", 1, request.inputs)
        assert (json.loads(reply)["outputs"], list(map(bytes, tail))) == (entries, contents)
        with pytest.raises(InvalidError):
            decoding.decode(text + b"".join(contents) + b"\0", len(text), None)


@pytest.mark.parametrize(("coding", "reference"), [("gzip", gzip), ("deflate", zlib)])
def test_compression_agrees_with_the_reference(monkeypatch, coding, reference):
    monkeypatch.setattr(compression, "_PIECE_BYTES", 1000)
    rng = random.Random(0)
    for size in (1, 999, 1000, 8000, 8001, 200_000):
        for content in (bytes(size), rng.randbytes(size)):
            compressed = reference.compress(content)
            assert compression.inflate(compressed, coding, size) == content
            assert reference.decompress(b"".join(compression.deflate([content], coding))) == content
            with pytest.raises(TooLargeError):
                compression.inflate(compressed, coding, size - 1)
            with pytest.raises(InvalidError):
                compression.inflate(compressed[:-1], coding, size)


@pytest.mark.parametrize(
    "text",
    [
        "[1,2,3,]",
        "[,1,2,3]",
        "[1111111,,2,3]",
        "[1,2,3333333,]",
        "[1,2 3]",
        "[01,2,3]",
        "[+1,2,3]",
        "[1_0,2,3]",
        "[1,2,nan]",
    ],
)
def test_malformed_numbers_are_refused(text):
    with pytest.raises(InvalidError, match="not valid JSON"):
        decoded("FP32", (3,), text)


def test_an_array_named_data_elsewhere_is_not_a_tensors():
    body = b'{"parameters":{"data":[7,8]},"inputs":[{"name":"x","datatype":"INT8","shape":[2],"data":[1,2]}]}'
    request = decoding.decode(body, None, None)
    assert (bytes(request.inputs[0].data), request.parameters) == (b"\1\2", {"data": [7, 8]})
