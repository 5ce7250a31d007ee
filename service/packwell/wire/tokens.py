"""Makes the tokens of keys, and keeps them out of messages."""

import re
import secrets

# No name can hold a tilde, so a token that is given in place of one is never stored.
_PREFIX = "pw~"
_TOKEN = re.compile(f"{_PREFIX}[0-9a-f]+")


def new_token() -> str:
    """Return a token of 256 random bits."""
    return _PREFIX + secrets.token_hex(32)


def is_token(text: str) -> bool:
    """Return whether a text has the form of a key's token."""
    return _TOKEN.fullmatch(text) is not None


def without_tokens(text: str) -> str:
    """Blank out any token that a client has put where it does not belong."""
    return _TOKEN.sub(f"{_PREFIX}...", text)
