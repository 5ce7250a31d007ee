"""Converts between the formula of a Map node and a nested expression.

A formula is a list of terms, each a function's name and the positions of its arguments. Positions
count the operands first and then the earlier terms, and the last term is the result.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from packwell_kernels.elementwise import Formula, evaluate


def flattened(expression: list[Any]) -> tuple[list[list[Any]], list[Any]]:
    """Return the formula and the operands of an expression such as ["exp", ["sub", x, 1.0]]."""
    name, *arguments = expression
    if not any(isinstance(argument, list) for argument in arguments):
        # Repeated operands are not merged here, so that `Node.function` recognizes the formula.
        return [[name, *range(len(arguments))]], arguments
    terms = list(_terms(expression, set()))
    parts = [part for term in terms for part in term[1:]]
    operands = list({id(part): part for part in parts if not isinstance(part, list)}.values())
    positions = {id(part): position for position, part in enumerate([*operands, *terms])}
    return [[name, *(positions[id(part)] for part in rest)] for name, *rest in terms], operands


def move_operand_first(
    formula: Formula, operands: Sequence[Any], first: Any
) -> tuple[list[list[Any]], list[Any]]:
    """Return the formula renumbered so that `first` is operand 0, and the other operands."""
    position = next(n for n, operand in enumerate(operands) if operand is first)
    renumbered = [*range(1, position + 1), 0, *range(position + 1, len(operands) + len(formula))]
    moved = [[name, *(renumbered[n] for n in arguments)] for name, *arguments in formula]
    return moved, [*operands[:position], *operands[position + 1 :]]


class _ExpressionBuilders(dict[str, Callable[..., Any]]):
    """Maps any function's name to a callable that builds its term instead of computing it."""

    def __missing__(self, name: str) -> Callable[..., Any]:
        return lambda *arguments: [name, *arguments]


def expression_of(
    formula: Formula, operands: Sequence[Any], **functions: Callable[..., Any]
) -> Any:
    """Return a formula as a nested expression, in which `functions` replace terms by name."""
    return evaluate(formula, operands, _ExpressionBuilders(functions))


def _terms(expression: list[Any], seen: set[int]) -> Iterator[list[Any]]:
    """Yield each distinct term of an expression, after the terms that it reads."""
    seen.add(id(expression))
    for part in expression:
        if isinstance(part, list) and id(part) not in seen:
            yield from _terms(part, seen)
    yield expression
