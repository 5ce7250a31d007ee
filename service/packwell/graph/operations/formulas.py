"""Converts between the formula of a Map node and a nested expression."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from packwell_kernels.elementwise import Formula, evaluate


def flattened(expression: list[Any]) -> tuple[list[list[Any]], list[Any]]:
    """Turn an expression such as ["exp", ["sub", x, 1.0]] into a formula and its operands."""
    name, *parts = expression
    if not any(isinstance(part, list) for part in parts):
        return [[name, *range(len(parts))]], parts  # as they stand, so that patterns can match
    terms = list(_terms(expression, set()))
    parts = [part for _, *arguments in terms for part in arguments]
    leaves = list({id(part): part for part in parts if not isinstance(part, list)}.values())
    places = {id(part): place for place, part in enumerate([*leaves, *terms])}
    return [[name, *(places[id(part)] for part in rest)] for name, *rest in terms], leaves


def with_first(
    formula: Formula, operands: Sequence[Any], first: Any
) -> tuple[list[list[Any]], list[Any]]:
    """The formula with `first` moved to the front of its operands, and the others."""
    position = next(n for n, each in enumerate(operands) if each is first)
    places = [*range(1, position + 1), 0, *range(position + 1, len(operands) + len(formula))]
    moved = [[name, *(places[n] for n in arguments)] for name, *arguments in formula]
    return moved, [*operands[:position], *operands[position + 1 :]]


class _Symbolic(dict[str, Callable[..., Any]]):
    def __missing__(self, name: str) -> Callable[..., Any]:
        return lambda *arguments: [name, *arguments]


def expression_of(
    formula: Formula, operands: Sequence[Any], **functions: Callable[..., Any]
) -> Any:
    """The reverse of `flattened`. The given `functions` replace the terms of those names."""
    return evaluate(formula, operands, _Symbolic(functions))


def _terms(expression: list[Any], seen: set[int]) -> Iterator[list[Any]]:
    seen.add(id(expression))
    for part in expression:
        if isinstance(part, list) and id(part) not in seen:
            yield from _terms(part, seen)
    yield expression
