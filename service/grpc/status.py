"""The gRPC status of each error, and the header blocks that carry it."""

from urllib.parse import quote

from grpc import StatusCode

from opserve.runtime.core import errors
from opserve.service.grpc.http2.headers import encode

CODINGS = ("identity", "deflate", "gzip")


class UnimplementedError(errors.OpserveError):
    """The server has no such method or compression."""


class NotGrpcError(errors.InvalidError):
    """The request is HTTP/2, but not a gRPC call."""


_CODES: dict[type, StatusCode] = {
    errors.OpserveError: StatusCode.INTERNAL,
    errors.InvalidError: StatusCode.INVALID_ARGUMENT,
    errors.UnauthenticatedError: StatusCode.UNAUTHENTICATED,
    errors.ForbiddenError: StatusCode.PERMISSION_DENIED,
    errors.NotFoundError: StatusCode.NOT_FOUND,
    errors.ConflictError: StatusCode.FAILED_PRECONDITION,
    errors.TooLargeError: StatusCode.RESOURCE_EXHAUSTED,
    errors.StorageFullError: StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: StatusCode.UNAVAILABLE,
    errors.DeadlineError: StatusCode.DEADLINE_EXCEEDED,
    UnimplementedError: StatusCode.UNIMPLEMENTED,
}
_HEAD_FIELDS = {
    ":status": "200",
    "content-type": "application/grpc",
    "grpc-accept-encoding": ",".join(CODINGS),
}
_UNESCAPED = "".join(chr(code) for code in range(32, 127) if chr(code) != "%")
# Clients drop calls whose headers pass 8 KB, and escaping can triple a message.
_MAX_MESSAGE_BYTES = 2000

HEAD = encode(_HEAD_FIELDS)
_OK, _OK_ALONE = encode({"grpc-status": "0"}), encode(_HEAD_FIELDS | {"grpc-status": "0"})


def trailers(error: errors.OpserveError | None, has_replied: bool) -> bytes:
    """A call that ends without a reply has a single block, which also holds the fields of `HEAD`."""
    if error is None:
        return _OK if has_replied else _OK_ALONE
    code = next(_CODES[kind] for kind in type(error).__mro__ if kind in _CODES)
    message = str(error).encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore").strip()
    fields = {"grpc-status": str(code.value[0]), "grpc-message": quote(message, _UNESCAPED)}
    if isinstance(error, NotGrpcError):
        fields[":status"] = "415"  # Another kind of client would take the usual 200 for success.
    return encode(fields if has_replied else _HEAD_FIELDS | fields)
