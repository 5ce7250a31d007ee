"""Parses the equation of an Einsum node."""

import re

from packwell.errors import InvalidParameter

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def parse_equation(equation: str, count: int) -> tuple[list[str], str]:
    """Return the terms of an Einsum's `count` inputs, and the term of its output.

    Without an arrow, the output has any ellipsis and then the letters that occur once, sorted.
    """
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if not arrow:
        output = "".join(sorted(c for c in set(inputs) if c.isalpha() and inputs.count(c) == 1))
        if "..." in inputs:
            output = "..." + output
    letters = output.replace("...", "")
    is_well_formed = len(terms) == count and all(map(_TERM.fullmatch, [*terms, output]))
    has_valid_output = set(letters) <= set(inputs) and len(set(letters)) == len(letters)
    if not (is_well_formed and has_valid_output):
        raise InvalidParameter(f"{equation!r} is no equation for {count} inputs")
    return terms, output
