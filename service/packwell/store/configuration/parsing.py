"""Parses Triton's ModelConfig message from protobuf text or JSON, within limits on its size.

Protobuf is imported on first use, since a server that restarts on its store parses nothing.
"""

import json
import re
from typing import Any

from packwell.errors import InvalidParameter, TooLarge, UnsupportedParameter
from packwell.wire.documents import brief

MOST_BYTES = 1 << 22
_MAX_TOKENS = 1 << 17

# Protobuf's text parser takes memory for each blank of a run and each escape of a string, and
# time that grows with the square of a run of backslashes.
_LONGEST_TOKEN = 1 << 16
_TOO_MANY_BACKSLASHES = "\\" * 33
_TOKEN = re.compile(
    r"""(?P<comment>\#[^\n]*+) | \s++ | [\w.+-]++
      | "(?:[^"\\\n]++|\\.)*+"? | '(?:[^'\\\n]++|\\.)*+'? | .""",
    re.VERBOSE,
)


def parse_text(content: bytes) -> Any:
    """Return the ModelConfig message that a config.pbtxt holds."""
    from google.protobuf import text_format

    from packwell.wire.triton.model_config import ModelConfig

    _check_size(len(content))
    if b"\0" in content:
        raise InvalidParameter(
            "the configuration holds NUL bytes, as UTF-16 does: save it as UTF-8"
        )
    text = content.decode("utf-8-sig", "replace")
    _check_tokens(text)
    try:
        return text_format.Parse(text, ModelConfig())
    except (text_format.ParseError, ValueError) as error:
        raise _unparsable(error) from None


def parse_json(text: object) -> Any:
    """Return the ModelConfig message that the `config` parameter of a `load` holds."""
    from google.protobuf import json_format

    from packwell.wire.triton.model_config import ModelConfig

    if not isinstance(text, str):
        raise _not_an_object()
    _check_size(len(text))
    if sum(map(text.count, "{[,:")) > _MAX_TOKENS:
        raise _too_many_tokens()
    message = ModelConfig()
    try:
        names = json.loads(text).keys()
    except (AttributeError, RecursionError, ValueError):
        raise _not_an_object() from None
    known = {name for field in message.DESCRIPTOR.fields for name in (field.name, field.json_name)}
    if unknown := names - known:
        raise UnsupportedParameter(f"config sets {brief(min(unknown))}, which is no field")
    try:
        return json_format.Parse(text, message)
    except (json_format.ParseError, ArithmeticError, TypeError, ValueError) as error:
        raise _unparsable(error) from None


def _check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise TooLarge(f"the configuration is past {MOST_BYTES} bytes")


def _check_tokens(text: str) -> None:
    """Raise if the text has too many tokens, or one that would be costly to parse."""
    tokens = text.count("\n")
    for match in _TOKEN.finditer(text):
        token = match[0]
        if not token.isspace():
            tokens += 1
        if tokens > _MAX_TOKENS:
            raise _too_many_tokens()
        if match["comment"]:
            continue
        if len(token) > _LONGEST_TOKEN or _TOO_MANY_BACKSLASHES in token:
            raise TooLarge(
                f"the configuration has a word, a string or a gap of over {_LONGEST_TOKEN} "
                f"characters, or {len(_TOO_MANY_BACKSLASHES)} backslashes in a row"
            )


def _too_many_tokens() -> TooLarge:
    return TooLarge(f"the configuration has more than {_MAX_TOKENS} words, marks and lines")


def _not_an_object() -> InvalidParameter:
    return InvalidParameter("config must be a string that holds a JSON object")


def _unparsable(error: Exception) -> InvalidParameter:
    # The parser quotes the whole line before it says what is wrong.
    text = str(error).encode(errors="backslashreplace").decode()
    shown = text if len(text) <= 300 else f"{text[:150]} ... {text[-150:]}"
    return InvalidParameter(f"the configuration cannot be parsed: {shown}")
