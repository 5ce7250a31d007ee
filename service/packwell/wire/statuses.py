"""Maps errors to HTTP statuses for the server, and their codes back for the client."""

from typing import Any

from packwell import errors

_STATUSES: dict[type[errors.Error], int] = {
    errors.InvalidParameter: 400,
    errors.Unauthorized: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.InvalidState: 409,
    errors.MissingParts: 409,
    errors.AlreadyExists: 412,
    errors.TooLarge: 413,
    errors.UnsupportedParameter: 422,
    errors.RateLimited: 429,
    errors.Overloaded: 503,
    errors.TimedOut: 503,
    errors.Unavailable: 503,
    errors.OutcomeUnknown: 504,
    errors.StorageFull: 507,
    errors.Error: 500,
}
_ERRORS_BY_CODE = {error_type.code: error_type for error_type in _STATUSES}


def status_of(error: errors.Error) -> int:
    """Return the status of the error's class, or of its nearest base that has one."""
    return next(_STATUSES[base] for base in type(error).__mro__ if base in _STATUSES)


def error_of(code: str, message: str) -> errors.Error:
    """Return the error that a server's code stands for, or a plain `Error` for an unknown code."""
    return _ERRORS_BY_CODE.get(code, errors.Error)(message)


def error_in(body: Any) -> errors.Error:
    """Return the error that an answer's JSON holds, in our own shape, OpenAI's or Cohere's."""
    failure = body["error"] if isinstance(body.get("error"), dict) else body
    return error_of(failure["code"], failure.get("message") or failure["error"])
