"""Errors named by meaning. Each transport picks its own status for them."""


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


def pack(error: OpserveError) -> PackedError:
    """The form in which an error crosses to another process."""
    return type(error).__name__, str(error)


def unpack(packed: PackedError) -> OpserveError:
    kind, message = packed
    return _BY_KIND.get(kind, OpserveError)(message)
