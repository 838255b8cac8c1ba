"""Errors named by meaning. Each transport picks its own status for them."""

import errno
import logging

log = logging.getLogger(__name__)


class OpserveError(Exception):
    """A fault of ours. Every message in this family is safe to show to a client."""


class InvalidError(OpserveError):
    """The request, model or setting is wrong."""


class NotFoundError(OpserveError):
    """No such model, version or sequence."""


class ConflictError(OpserveError):
    """The change contradicts what is already stored or served."""


class TooLargeError(OpserveError):
    """A size limit would be passed."""


class UnavailableError(OpserveError):
    """Full, draining or still loading: worth another try."""


class DeadlineError(OpserveError):
    """The request's timeout or the run timeout passed."""


class CrashError(OpserveError):
    """The engine's process died on this request or model."""


class StorageFullError(OpserveError):
    """The disk has no room for what was to be written."""


class UnauthenticatedError(OpserveError):
    """A key is needed and none that is known was given."""


class ForbiddenError(OpserveError):
    """The caller may not do this."""


_BY_KIND = {kind.__name__: kind for kind in OpserveError.__subclasses__()}

PackedError = tuple[str, str]


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def as_failure(error: BaseException) -> OpserveError:
    """What to tell a client about `error`. An unforeseen one is logged, and its text kept back."""
    if isinstance(error, OpserveError):
        return error
    if is_disk_full(error):
        return StorageFullError("the server's disk is full; nothing was changed")
    if isinstance(error, MemoryError):
        return TooLargeError("this needs more memory than the server has")
    log.error("internal error", exc_info=error)
    return OpserveError(f"internal error ({type(error).__name__}); the server's log has more")


def pack(error: OpserveError) -> PackedError:
    """The form in which an error crosses to another process."""
    kind = next(kind for kind in type(error).__mro__ if kind.__module__ == __name__)
    return kind.__name__, str(error)


def unpack(packed: PackedError) -> OpserveError:
    kind, message = packed
    return _BY_KIND.get(kind, OpserveError)(message)


def overdue(run_timeout_seconds: float) -> DeadlineError:
    return DeadlineError(f"the run took longer than the run timeout of {run_timeout_seconds:g} s")
