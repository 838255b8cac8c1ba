"""The parsers under gRPC, on generated input, against h2, hpack and protobuf."""

import itertools

import h2.events
import hpack
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.grpc.service_pb2 import ModelInferRequest

from opserve.service.grpc.http2.headers import HeaderReader
from opserve.service.grpc.inference import split_raw_inputs
from tests.e2e.grpc.offline import conversation, play
from tests.e2e.grpc.support import framed

examples = settings(max_examples=100, deadline=None, database=None)
edits = st.lists(st.tuples(st.integers(0, 10_000), st.integers(0, 255)), max_size=3)


def edited(data, changes):
    data = bytearray(data)
    for at, byte in changes if data else ():
        data[at % len(data)] = byte
    return bytes(data)


@examples
@given(st.lists(st.binary(max_size=300), max_size=5), st.lists(st.integers(1, 200), min_size=1, max_size=5))
def test_it_does_not_matter_where_the_network_cuts_the_bytes(messages, sizes):
    client, data = conversation(messages)
    cuts = list(itertools.takewhile(lambda at: at < len(data), itertools.accumulate(itertools.cycle(sizes))))
    events = client.receive_data(play([data[a:b] for a, b in itertools.pairwise([0, *cuts, len(data)])]))
    for index, message in enumerate(messages):
        own = [each for each in events if getattr(each, "stream_id", 0) == 2 * index + 1]
        assert b"".join(getattr(each, "data", b"") for each in own) == framed(message) * 2
        assert own[-2].headers == [(b"grpc-status", b"0")]
    assert sum(isinstance(each, h2.events.PingAckReceived) for each in events) == len(messages)


@examples
@given(edits)
def test_damaged_frames_raise_nothing_and_leave_nothing(changes):
    assert play([edited(conversation([b"one", b"two", b""])[1], changes)])


@pytest.mark.parametrize(
    ("frames", "code"),
    [
        (b"\xff\xff\xff\0\0\0\0\0\1", 6),
        (b"\0\0\1\1\4\0\0\0\x63\xfe", 9),
        (b"\0\0\0\1\0\0\0\0\x63" + (b"\0\x40\0\x09\0\0\0\0\x63" + bytes(1 << 14)) * 5, 11),
        (b"\0\x20\0\1\4\0\0\0\x63" + b"\x82" * (1 << 13), 11),
        (b"\0\0\4\x08\0\0\0\0\0\x7f\xff\xff\xff", 3),
        (b"\0\0\0\0\0\0\0\0\x63", 1),
    ],
    ids=["huge frame", "unknown index", "endless headers", "header bomb", "huge window", "unopened stream"],
)
def test_a_breach_of_the_protocol_ends_the_connection_with_its_code(frames, code):
    client, data = conversation([])
    assert client.receive_data(play([data + frames]))[-1].error_code == code


@examples
@given(
    st.lists(st.dictionaries(st.sampled_from("abc"), st.sampled_from(["1", "2", "x" * 2100])), max_size=30)
)
def test_cached_header_blocks_follow_the_table(calls):
    encoder, reader = hpack.Encoder(), HeaderReader()
    for headers in calls:
        block = encoder.encode(headers, huffman=False)
        assert (reader.known[block] if block in reader.known else reader.read(block)) == headers


@examples
@given(st.lists(st.sampled_from([0, 1, 127, 128, 20_000]), max_size=4), edits)
def test_splitting_off_raw_inputs_agrees_with_protobuf(sizes, changes):
    def parsed(data, raw=()):
        try:
            message = ModelInferRequest.FromString(data)
        except DecodeError:
            return None
        message.raw_input_contents.extend(map(bytes, raw))
        return message

    contents = [bytes([index]) * size for index, size in enumerate(sizes)]
    request = ModelInferRequest(model_name="m", inputs=[{"name": "x"}], raw_input_contents=contents)
    data = request.SerializeToString() + ModelInferRequest(id="last").SerializeToString()
    assert split_raw_inputs(data)[1] == contents
    assert parsed(*split_raw_inputs(edited(data, changes))) == parsed(edited(data, changes))
