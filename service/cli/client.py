"""The commands' HTTP client. Every failure becomes an error of one line."""

import ipaddress
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx

from opserve.runtime.core.errors import InvalidError, OpserveError, UnavailableError


@dataclass(frozen=True)
class Address:
    url: str
    key: str
    # Whether the user gave the address on the command line.
    is_typed: bool = False


def model_path(name: str, version: str | None = None) -> str:
    if "/" in name or name in (".", ".."):
        raise InvalidError(f"'{name}' cannot name a model: it would be read as a path")
    return f"/v2/models/{quote(name, safe='', errors='replace')}" + (
        f"/versions/{version}" if version else ""
    )


class Client:
    def __init__(self, address: Address) -> None:
        try:
            self.url = httpx.URL(address.url)
        except httpx.InvalidURL as error:
            raise InvalidError(f"'{address.url}' is not a URL: {error}") from None
        if self.url.scheme not in ("http", "https") or not self.url.host or (self.url.port or 0) > 65535:
            raise InvalidError(f"'{address.url}' is not a URL such as http://127.0.0.1:8000")
        self.headers = {"authorization": f"Bearer {address.key}"} if address.key else {}
        self._http = httpx.Client(
            base_url=self.url,
            headers=self.headers,
            # Loading and quantizing can take very long, and the server has its own time limits.
            timeout=httpx.Timeout(None, connect=10),
            # With a transport of its own, httpx ignores the proxy variables and still honours SSL_CERT_FILE.
            transport=httpx.HTTPTransport() if _is_local(self.url.host) else None,
        )

    def close(self) -> None:
        self._http.close()

    def call(self, method: str, path: str, **more: Any) -> bytes:
        with self._reply(method, path, **more) as reply:
            return reply.read()

    def json(self, method: str, path: str, **more: Any) -> Any:
        with self._reply(method, path, **more) as reply:
            reply.read()
            try:
                return reply.json()
            except ValueError:
                raise InvalidError(f"{self.url} does not answer with JSON; is it opserve?") from None

    def download(self, path: str, target: Path) -> None:
        with self._reply("GET", path) as reply, target.open("wb") as file:
            file.writelines(reply.iter_bytes())

    @contextmanager
    def _reply(self, method: str, path: str, **more: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **more) as reply:
                if reply.status_code != 200:
                    raise _refusal(reply)
                yield reply
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise UnavailableError(
                f"cannot reach {self.url} ({error}); start 'opserve serve', or give --url"
            ) from None
        except httpx.HTTPError as error:
            raise UnavailableError(f"the connection to {self.url} failed: {error}") from None


def _refusal(reply: httpx.Response) -> OpserveError:
    reply.read()
    try:
        message = str(reply.json()["error"])
    except (ValueError, KeyError, TypeError):
        return OpserveError(f"{reply.url} answered {reply.status_code} {reply.reason_phrase}")
    if reply.status_code == 401:
        message = f"{message.partition(';')[0]}; give --api-key or --admin-key"
    message = message.replace("send an inference request, or PUT an example", "give inputs with --request")
    return InvalidError(message) if reply.status_code == 400 else OpserveError(message)


def _is_local(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified
