"""A closed-loop load generator. Requests are built once, and replies are only delimited, never decoded."""

import asyncio
import time
from array import array
from dataclasses import dataclass, field

import httptools
import httpx
import uvloop

from opserve.runtime.core.errors import UnavailableError

# How long the last replies are awaited. The server's own run timeout normally ends them first.
_GRACE_SECONDS = 600


@dataclass
class LoadResult:
    latencies: "array[float]" = field(default_factory=lambda: array("d"))
    failures: int = 0
    first_failure: str = ""
    # From the first request to the last reply.
    seconds: float = 0
    # The share of one core that this process used.
    client_load: float = 0

    def fail(self, reason: str) -> None:
        self.failures += 1
        self.first_failure = self.first_failure or reason


def generate(
    url: httpx.URL, path: str, headers: dict[str, str], body: bytes, concurrency: int, seconds: float
) -> LoadResult:
    """Keeps `concurrency` POST requests in flight for `seconds`, then waits for their replies."""
    fields = {"host": url.netloc.decode(), "content-length": str(len(body)), **headers}
    lines = [f"POST {url.raw_path.decode().rstrip('/')}{path} HTTP/1.1", *map(": ".join, fields.items())]
    try:
        return uvloop.run(_run(url, "\r\n".join([*lines, "", ""]).encode() + body, concurrency, seconds))
    except TimeoutError:
        raise UnavailableError(f"{url} stopped answering") from None
    except OSError as error:
        raise UnavailableError(f"cannot open {concurrency} connections to {url}: {error}") from None


async def _run(url: httpx.URL, request: bytes, concurrency: int, seconds: float) -> LoadResult:
    loop, outcome, is_tls = asyncio.get_running_loop(), LoadResult(), url.scheme == "https"
    port = url.port or (443 if is_tls else 80)
    callers = []
    for _ in range(concurrency):
        _, caller = await loop.create_connection(
            lambda: _Caller(request, outcome), url.host, port, ssl=is_tls or None
        )
        callers.append(caller)
    started, cpu_started = time.perf_counter(), time.process_time()
    for caller in callers:
        caller.begin(started + seconds)
    await asyncio.wait_for(asyncio.gather(*(caller.done for caller in callers)), seconds + _GRACE_SECONDS)
    outcome.seconds = time.perf_counter() - started
    outcome.client_load = (time.process_time() - cpu_started) / outcome.seconds
    return outcome


class _Caller(asyncio.Protocol):
    """One connection, which sends the next request as soon as a reply is complete."""

    def __init__(self, request: bytes, outcome: LoadResult) -> None:
        self._request, self._outcome = request, outcome
        self._parser = httptools.HttpResponseParser(self)
        self._sent_at = self._deadline = 0.0
        self._last_chunk = b""
        self.done = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport: asyncio.Transport = transport  # type: ignore[assignment]

    def begin(self, deadline: float) -> None:
        self._deadline, self._sent_at = deadline, time.perf_counter()
        if not self.done.done():
            self._transport.write(self._request)

    def data_received(self, data: bytes) -> None:
        self._last_chunk = data
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            self._transport.abort()

    def on_message_complete(self) -> None:
        now = time.perf_counter()
        if (status := self._parser.get_status_code()) == 200:
            self._outcome.latencies.append(now - self._sent_at)
        else:
            text = self._last_chunk.rpartition(b"\r\n\r\n")[2][:300].decode(errors="replace")
            self._outcome.fail(f"{status} {text}")
        if now < self._deadline:
            self._sent_at = now
            self._transport.write(self._request)
        elif not self.done.done():
            self.done.set_result(None)
            self._transport.close()

    def connection_lost(self, error: Exception | None) -> None:
        if not self.done.done():
            self._outcome.fail("the server closed a connection")
            self.done.set_result(None)
