"""Maps errors to HTTP statuses for the server, and their codes back for the client."""

from packwell import errors

STATUSES: dict[type[errors.Error], int] = {
    errors.InvalidParameter: 400,
    errors.Unauthorized: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.InvalidState: 409,
    errors.MissingParts: 409,
    errors.AlreadyExists: 412,
    errors.TooLarge: 413,
    errors.UnsupportedParameter: 422,
    errors.Overloaded: 503,
    errors.TimedOut: 503,
    errors.Unavailable: 503,
    errors.StorageFull: 507,
    errors.Error: 500,
}
_KINDS = {kind.code: kind for kind in STATUSES}


def status_of(error: errors.Error) -> int:
    return next(STATUSES[kind] for kind in type(error).__mro__ if kind in STATUSES)


def error_of(code: str, message: str) -> errors.Error:
    return _KINDS.get(code, errors.Error)(message)
