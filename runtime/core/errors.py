"""Errors named by meaning. Each transport picks its own status for them."""

import errno
import logging
import os
import re

log = logging.getLogger(__name__)


class OpserveError(Exception):
    """The base class, and by itself a fault of the server. Every message is safe to show to a client."""


class InvalidError(OpserveError):
    """The request, model or setting is wrong."""


class NotFoundError(OpserveError):
    """No such model, version or sequence."""


class ConflictError(OpserveError):
    """The change contradicts what is already stored or served."""


class TooLargeError(OpserveError):
    """A size limit would be passed."""


class UnavailableError(OpserveError):
    """The server is full, draining or still loading. The caller should try again."""


class ShortageError(UnavailableError):
    """The server lacks descriptors, processes or its working files. No model or request is at fault."""


class DeadlineError(OpserveError):
    """The request's timeout or the run timeout passed."""


class CrashError(OpserveError):
    """The engine's process died on this request or model."""


class StorageFullError(OpserveError):
    """The disk has no room for what was to be written."""


class UnauthenticatedError(OpserveError):
    """A key is needed, and the caller sent none or a wrong one."""


class ForbiddenError(OpserveError):
    """The caller may not do this."""


_BY_KIND = {
    kind.__name__: kind for kind in (*OpserveError.__subclasses__(), *UnavailableError.__subclasses__())
}

_SHORTAGES = {
    errno.EMFILE: "file descriptors",
    errno.ENFILE: "file descriptors",
    errno.EAGAIN: "processes or threads",
    errno.ENOMEM: "memory",
    errno.ENOBUFS: "memory",
}
# Python's threads, the dynamic loader and onnxruntime report these errors as text only.
_SHORTAGE_TEXTS = {
    "file descriptors": rf"{os.strerror(errno.EMFILE)}|(system error number|errcode =) 2[34]\b",
    "processes or threads": rf"can't start new thread|pthread_create failed|{os.strerror(errno.EAGAIN)}",
}

PackedError = tuple[str, str]


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_shortage(error: BaseException) -> bool:
    """Whether a system call failed because a resource ran out, and not because of the file it was given."""
    return isinstance(error, OSError) and error.errno in _SHORTAGES


def as_load_failure(error: BaseException) -> OpserveError:
    """Like `as_failure`, but also recognises a shortage that the engine reported as a bad model."""
    if not isinstance(error, UnavailableError | OSError):
        for resource, pattern in _SHORTAGE_TEXTS.items():
            if re.search(pattern, str(error)):
                return out_of(resource)
    return as_failure(error)


def out_of(resource: str) -> ShortageError:
    return ShortageError(f"the server has run out of {resource}; try again")


def as_failure(error: BaseException) -> OpserveError:
    """The error to send to a client. An unexpected exception is logged, and its text is not sent."""
    if isinstance(error, OpserveError):
        return error
    if is_disk_full(error):
        return StorageFullError("the server's disk is full; nothing was changed")
    if isinstance(error, OSError) and error.errno in _SHORTAGES:
        return out_of(_SHORTAGES[error.errno])
    if isinstance(error, RuntimeError) and str(error) == "can't start new thread":
        return out_of("processes or threads")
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
