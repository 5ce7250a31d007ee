"""Finds hard-swish, SiLU and GELU where an exporter has decomposed them.

Each is a product of x, a gate and some numbers, in any order and grouping. So the product is
flattened first, and only the gates need patterns.
"""

import math
from collections.abc import Iterator
from itertools import permutations

import numpy as np

from packwell.graph.ir import Graph, Node, Value, pointwise

_MAX_DEPTH = 4  # of nested multiplications
_CUBE_FORMULA = [["mul", 0, 0], ["mul", 1, 0]]


def fuse_activations(graph: Graph) -> None:
    """Replace each decomposed activation by a Map of that one function."""
    matcher = _Matcher(graph.producers())
    for position, node in enumerate(graph.nodes):
        if node.function in ("mul", "div") and (match := matcher.activation(node.output)):
            name, x = match
            graph.nodes[position] = pointwise(name, [x], node.output, node.label)
    graph.prune()


class _Matcher:
    """Matches patterns backwards from a value, through the nodes that produce it."""

    def __init__(self, producers: dict[Value, Node]) -> None:
        self._producers = producers

    def activation(self, y: Value) -> tuple[str, Value] | None:
        """Return the name and the input of the activation that `y` is, or None."""
        if y.dtype.kind != "f":
            return None
        for depth in range(1, _MAX_DEPTH):
            coefficient, factors = self._product(y, depth)
            if len(factors) != 2:
                continue
            for x, gate in permutations(factors):
                for name, wanted in self._gates(x, gate):
                    if _near(coefficient, wanted, x) and x.rank == y.rank:
                        return name, x
        return None

    def _gates(self, x: Value, gate: Value) -> Iterator[tuple[str, float]]:
        """Yield each activation that `x * gate` could be, with the coefficient that it needs."""
        if self._input_of(gate, "sigmoid") is x:
            yield "silu", 1
        if self._input_of(gate, "hard_sigmoid", 1 / 6, 0.5) is x:
            yield "hard_swish", 1
        if self._input_of(self._input_of(gate, "clamp", 0, 6), "add", 3) is x:
            yield "hard_swish", 1 / 6
        odd = self._input_of(gate, "add", 1)
        if self._scaled(self._input_of(odd, "erf"), math.sqrt(0.5)) == [x]:
            yield "gelu", 0.5
        for inner in self._scaled(self._input_of(odd, "tanh"), math.sqrt(2 / math.pi)):
            for first, second in permutations(self._operands(inner, "add")):
                if first is x and second and self._is_cubic(second, x):
                    yield "gelu_tanh", 0.5

    def _is_cubic(self, term: Value, x: Value) -> bool:
        """Return whether `term` is 0.044715 * x^3, as in GELU's tanh form."""
        products = (self._product(term, depth) for depth in range(1, _MAX_DEPTH))
        return any(
            _near(number, 0.044715, x) and factors == [x] * 3 for number, factors in products
        )

    def _scaled(self, value: Value | None, wanted: float) -> list[Value]:
        """Return [v] if `value` is v times `wanted`, or else []."""
        if value is None:
            return []
        coefficient, factors = self._product(value, 1)
        return factors if len(factors) == 1 and _near(coefficient, wanted, value) else []

    def _operands(self, value: Value | None, function: str) -> list[Value | None]:
        """Return the inputs of `function` if it produces `value`, or else [None, None]."""
        node = self._producers.get(value) if value else None
        return node.inputs if node and node.function == function else [None, None]

    def _input_of(self, value: Value | None, function: str, *numbers: float) -> Value | None:
        """Return v if `value` is function(v, *numbers), or else None."""
        operands = self._operands(value, function)
        orders = [operands, operands[::-1]] if function == "add" else [operands]
        for x, *rest in orders:
            if x and all(_near(_number(v, x), n, x) for v, n in zip(rest, numbers, strict=True)):
                return x
        return None

    def _product(self, value: Value, depth: int) -> tuple[float, list[Value]]:
        """Flatten `depth` levels of multiplication into a coefficient and the other factors."""
        node = self._producers.get(value)
        if node and node.attributes.get("formula") == _CUBE_FORMULA:
            return 1, node.operands * 3
        if not node or not depth or node.function not in ("mul", "div"):
            return 1, [value]
        left, right = node.operands
        if node.function == "div":
            divisor = _number(right, left)
            coefficient, factors = self._product(left, depth - 1)
            return (coefficient / divisor, factors) if divisor else (1, [value])
        coefficient, factors = 1.0, []
        for operand, other in ((left, right), (right, left)):
            number = _number(operand, other)
            if number is None:
                number, inner_factors = self._product(operand, depth - 1)
                factors += inner_factors
            coefficient *= number
        return coefficient, factors


def _number(value: Value | None, beside: Value) -> float | None:
    """Return a constant's one number, or None if it is extreme or would broadcast `beside`."""
    if value is None or not value.is_one_number or len(value.shape) > (beside.rank or 0):
        return None
    number = float(np.asarray(value.data).item())
    # Factors such as 1e30 and 1e-30 may cancel in a coefficient, and still overflow on the way.
    is_modest = number == 0 or 2.0**-8 <= abs(number) <= 2.0**8
    return number if is_modest else None


def _near(number: float | None, wanted: float, x: Value) -> bool:
    """Compare loosely: exporters write 1/6 or sqrt(2) with five digits, and f16 holds three."""
    tolerance = 1e-3 if x.dtype.itemsize == 2 else 2e-5
    return number is not None and math.isclose(number, wanted, rel_tol=tolerance)
