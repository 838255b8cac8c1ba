"""The HTTP status of each error. The metrics label requests with it, for gRPC too."""

from opserve.runtime.core import errors

CLIENT_GONE = 499

_STATUSES = {
    errors.InvalidError: 400,
    errors.UnauthenticatedError: 401,
    errors.ForbiddenError: 403,
    errors.NotFoundError: 404,
    errors.ConflictError: 409,
    errors.TooLargeError: 413,
    errors.UnavailableError: 503,
    errors.DeadlineError: 504,
    errors.StorageFullError: 507,
}


def status_of(error: errors.OpserveError) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
