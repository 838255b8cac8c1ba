"""Who may do what: keys, and the checks that keep other sites' pages away from a local server."""

import enum
import hashlib
import hmac
import ipaddress
import socket
from collections.abc import Mapping
from urllib.parse import urlsplit

from opserve.runtime.core.errors import ForbiddenError, UnauthenticatedError
from opserve.service.settings import Settings


class Need(enum.Enum):
    NOTHING = enum.auto()
    API = enum.auto()
    ADMIN = enum.auto()


def _digest(key: str) -> bytes:
    # All digests have the same length, so comparing them does not reveal the length of the key.
    return hashlib.sha256(key.encode(errors="replace")).digest()


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


class Access:
    def __init__(self, settings: Settings) -> None:
        self._api_key = _digest(settings.api_key) if settings.api_key else None
        self._admin_key = _digest(settings.admin_key) if settings.admin_key else self._api_key
        address = _address(settings.host)
        self._is_loopback = address.is_loopback if address else settings.host == "localhost"
        self._allowed_hosts = {host.strip().lower() for host in settings.allowed_hosts}
        self._own_names = {"localhost", settings.host.lower(), socket.gethostname().lower()}

    def check(self, need: Need, headers: Mapping[str, str]) -> None:
        """Checks an HTTP request's site and key. Header names must be in lower case."""
        if need is not Need.NOTHING:
            self._check_site(headers)
            self.check_key(need, headers.get("authorization", ""))

    def check_key(self, need: Need, authorization: str) -> None:
        required = {Need.API: self._api_key, Need.ADMIN: self._admin_key}.get(need)
        if required is None:
            if need is Need.ADMIN and not self._is_loopback:
                raise ForbiddenError(
                    "this server is not bound to loopback, so changes need a key: start it with --admin-key"
                )
            return
        scheme, _, key = authorization.strip().partition(" ")
        offered = _digest(key.strip() if scheme.lower() == "bearer" else "")
        is_admin, is_user = (
            hmac.compare_digest(offered, each or b"") for each in (self._admin_key, self._api_key)
        )
        if is_admin or (is_user and need is Need.API):
            return
        if is_user:
            raise ForbiddenError("this needs the admin key, not the API key")
        raise UnauthenticatedError(
            f"{'the key is wrong' if authorization else 'a key is needed'}; send 'Authorization: Bearer KEY'"
        )

    def _check_site(self, headers: Mapping[str, str]) -> None:
        host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
        try:
            host_name, origin_parts = urlsplit(f"//{host}").hostname or "", urlsplit(origin)
        except ValueError:
            raise ForbiddenError("the Host or Origin header is malformed") from None
        is_own_page = host and origin_parts.netloc == host
        if origin and not is_own_page and origin_parts.hostname not in self._allowed_hosts:
            raise ForbiddenError(f"pages from '{origin[:200]}' may not call this server; see --allowed-hosts")
        # Browsers fetch images and scripts without an Origin. Following a link is allowed, because only the
        # user sees the reply.
        is_embedded = headers.get("sec-fetch-site") in ("cross-site", "same-site") and not origin
        if is_embedded and headers.get("sec-fetch-dest") != "document":
            raise ForbiddenError("another site's page may not embed this server's replies")
        # With DNS rebinding, a page points its own name at this machine and passes the Origin check. An API
        # key stops that; without one, the Host must be a known name.
        is_browser = origin or headers.get("user-agent", "").startswith("Mozilla/")
        if self._is_loopback or (is_browser and not self._api_key):
            is_known = (
                not host
                or _address(host_name)
                or host_name.endswith(".localhost")
                or host_name in self._own_names
            )
            if not (is_known or self._allowed_hosts & {host_name, "*"}):
                raise ForbiddenError(
                    f"this server does not answer to the name '{host_name[:200]}'; see --allowed-hosts"
                )
