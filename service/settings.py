"""Everything that `opserve serve` can be told."""

import msgspec

from opserve.runtime.runtime import RuntimeSettings


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    runtime: RuntimeSettings
    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int | None = None
    api_key: str | None = None
    admin_key: str | None = None
    allowed_hosts: tuple[str, ...] = ()
    tls_cert: str | None = None
    tls_key: str | None = None
    max_request_bytes: int = 1 << 30
    max_connections: int = 4096
    client_timeout_seconds: float = 30.0
    drain_seconds: int = 0
    log_format: str = "text"
    access_log: bool = False

    def __repr__(self) -> str:
        return "Settings(...)"  # The default would show the API and admin keys.
