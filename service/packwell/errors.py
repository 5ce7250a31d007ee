"""The errors that every layer raises. A message gives the place, the value and the rule."""


class Error(Exception):
    """The base of every packwell error. `code` names the kind in an HTTP answer."""

    code = "internal"


class InvalidParameter(Error):
    """A value breaks a rule."""

    code = "invalid_parameter"


class UnsupportedParameter(Error):
    """A value is valid, but packwell does not implement it."""

    code = "unsupported_parameter"


class InvalidState(Error):
    """The request is valid, but the state of a cache or a store forbids it."""

    code = "invalid_state"


class AlreadyExists(InvalidState):
    """A request asked to create and never replace, and the name or version is taken."""

    code = "already_exists"


class MissingParts(InvalidState):
    """An upload left out parts of its file that the server does not have."""

    code = "missing_parts"


class NotFound(Error):
    """No operator, model, version or cache has that name."""

    code = "not_found"


class TooLarge(Error):
    """A request exceeds a limit."""

    code = "too_large"


class StorageFull(Error):
    """The disk, or the `max_bytes` of a cache or a key, has no room."""

    code = "storage_full"


class Overloaded(Error):
    """The server's queue is full. The request may be sent again."""

    code = "overloaded"
    retry_after = 1
    """The seconds to wait before that."""


class RateLimited(Overloaded):
    """A key has sent more requests than its `requests_per_second`."""

    code = "rate_limited"


class TimedOut(Error):
    """A request's `timeout` passed while it waited, so it did not run."""

    code = "timed_out"


class Cancelled(Error):
    """A run was ended early by its budget's `Cancellation`."""

    code = "cancelled"


class Unavailable(Error):
    """A store or a cache cannot be used: its files are gone, or their disk has failed."""

    code = "unavailable"


class OutcomeUnknown(Error):
    """A bucket stopped answering while it took a change, which may or may not have been made."""

    code = "outcome_unknown"


class Unauthorized(Error):
    """The token is missing or unknown, or its key has expired."""

    code = "unauthorized"


class Forbidden(Error):
    """The caller may not do this."""

    code = "forbidden"
