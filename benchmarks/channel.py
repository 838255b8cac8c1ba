"""python -m benchmarks.channel: many calls from many threads over one grpcio channel, beside an open stream.

Every answer is checked. The exit status is 1 if any call, or the stream, failed.
"""

import argparse
import itertools
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import numpy as np
from tritonclient.grpc import service_pb2 as messages

from benchmarks import processes
from benchmarks.soak import grpc_client
from benchmarks.soak.calls import ANSWER_SECONDS, Case, Reply, equals, outcome_of
from tests import models

_STREAM_PAUSE_SECONDS = 0.05


def numbered(number: int) -> Case:
    """No two calls have the same answer, so one that reaches another caller is noticed."""
    x = np.float32([[number % 1000, number // 1000 % 1000, number // 1000**2]])
    return Case("plus", {"x": x}, equals(x + 1))


def outcome(case: Case, reply: Reply) -> str:
    return f"{outcome_of(case, reply, may_expire=False)} {reply.message[:200]}".strip()


def call(channel: grpc.Channel, numbers: range) -> Counter[str]:
    infer = channel.unary_unary(grpc_client.INFER, None, messages.ModelInferResponse.FromString)
    outcomes: Counter[str] = Counter()
    for case in map(numbered, numbers):
        try:
            reply = grpc_client.decode(infer(grpc_client.encode(case), timeout=ANSWER_SECONDS))
        except grpc.RpcError as error:
            reply = grpc_client.decode_failure(error)
        outcomes[outcome(case, reply)] += 1
    return outcomes


def stream(channel: grpc.Channel, calls_ended: threading.Event) -> Counter[str]:
    """Keeps one stream in use until the calls have ended, and sends it one more request after that."""
    outcomes: Counter[str] = Counter()
    sent = 0

    def requests() -> Iterator[bytes]:
        nonlocal sent
        for number in itertools.count():
            is_last = calls_ended.wait(_STREAM_PAUSE_SECONDS)
            sent += 1
            yield grpc_client.encode(numbered(number))
            if is_last:
                break
        give_up.start()

    give_up = threading.Timer(ANSWER_SECONDS, lambda: replies.cancel())
    give_up.daemon = True
    open_stream = channel.stream_stream(
        grpc_client.STREAM, None, messages.ModelStreamInferResponse.FromString
    )
    replies = open_stream(requests())
    try:
        for number, message in enumerate(replies):
            outcomes[outcome(numbered(number), grpc_client.decode_streamed(message))] += 1
    except grpc.RpcError as error:
        return outcomes + Counter([f"the stream failed: {grpc_client.decode_failure(error).message}"])
    unanswered = sent - outcomes.total()
    return outcomes + Counter({"unanswered": unanswered, "ended early": not calls_ended.is_set()})


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.channel", description=__doc__)
    parser.add_argument("--calls", type=int, default=200_000, help="(default: 200,000)")
    parser.add_argument("--threads", type=int, default=16, help="(default: 16)")
    options = parser.parse_args()
    if min(options.calls, options.threads) < 1:
        parser.error("--calls and --threads must be at least 1")
    with (
        processes.opserve(grpc=True) as server,
        grpc.insecure_channel(server.grpc_address, grpc_client.CHANNEL_OPTIONS) as channel,
        ThreadPoolExecutor(options.threads + 1) as pool,
    ):
        model = models.plus(1).SerializeToString()
        httpx.put(
            f"{server.url}/v2/models/plus", content=model, timeout=60, trust_env=False
        ).raise_for_status()
        began, calls_ended = time.monotonic(), threading.Event()
        streamed = pool.submit(stream, channel, calls_ended)
        shares = (range(first, options.calls, options.threads) for first in range(options.threads))
        try:
            called = sum(pool.map(lambda share: call(channel, share), shares), Counter[str]())
        finally:
            calls_ended.set()
        results = {"calls": called, "stream": streamed.result()}
    for kind, outcomes in results.items():
        for text, count in outcomes.most_common(10):
            print(f"{kind:6} {count:10,} {text}")
    failures = sum(outcomes.total() - outcomes["right"] for outcomes in results.values())
    seconds = time.monotonic() - began
    print(f"{options.calls:,} calls from {options.threads} threads in {seconds:.0f} s: {failures:,} failures")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
