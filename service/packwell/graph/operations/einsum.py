"""Parses the equation of an Einsum node."""

import re

from packwell.errors import InvalidParameter

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def parse_equation(equation: str, count: int) -> tuple[list[str], str]:
    """The terms of an Einsum's `count` inputs, and of its output."""
    given, arrow, output = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    if not arrow:
        once = sorted(each for each in set(given) if each.isalpha() and given.count(each) == 1)
        output = "..." * ("..." in given) + "".join(once)
    letters = output.replace("...", "")
    is_valid = all(map(_TERM.fullmatch, [*terms, output])) and set(letters) <= set(given)
    if not is_valid or len(terms) != count or len(set(letters)) < len(letters):
        raise InvalidParameter(f"{equation!r} is no equation for {count} inputs")
    return terms, output
