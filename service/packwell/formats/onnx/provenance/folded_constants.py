"""Finds the constants into which an optimizer may have folded a call of a module.

A module that is called on a constant, as DeBERTa's projections are on its table of positions, can
be computed ahead. That call leaves only its result in the file, which no adapter can change. The
result is recognised by its name, by being near the module, and by having rows of the right length.
"""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from packwell.formats.onnx.provenance.constant_uses import PRODUCTS, ConstantUse
from packwell.graph.module_paths import enclosing_paths

_MOST_VALUES_OF_A_MASK = 3
_SAMPLE_SIZE = 4096

_Names = defaultdict[str, dict[int, str]]
"""The names of constants, by a module's path and then by a length or a size."""


class FoldedConstants:
    """Indexes computed constants by the modules that make or read them."""

    def __init__(self, uses: Iterable[ConstantUse]) -> None:
        # These are by the lengths that the constants' rows could have.
        self._results_in: _Names = defaultdict(dict)  # possible results of whole layers
        self._results_below: _Names = defaultdict(dict)  # the same, in any descendant of the path
        self._look_ups_in: _Names = defaultdict(dict)  # possible rows of an embedding table
        # These are by the constants' sizes.
        self._copies_in: _Names = defaultdict(dict)  # possible copies of a weight matrix
        self._vectors_in: _Names = defaultdict(dict)  # possible norms or sums of a weight matrix
        for use in uses:
            if use.name.is_computed and not use.name.parameters:
                self._add(use)

    def hiding_a_call(self, path: str, weight: ConstantUse) -> str | None:
        """Return the name of a constant that may hold a call of the module at `path`, or None."""
        ancestors = list(enclosing_paths(path))
        width = weight.width
        names = [self._results_in[outer].get(width) for outer in ancestors]
        if weight.is_product_weights:
            names += [self._results_below[parent].get(width) for parent in ancestors[:1]]
        else:
            names += [self._copies_in[outer].get(weight.constant.size) for outer in ancestors]
        if weight.node.op == "Gather":
            names += [self._look_ups_in[outer].get(width) for outer in (path, *ancestors)]
        return next(filter(None, names), None)

    def computed_from(self, path: str, weight: ConstantUse) -> str | None:
        """Return the name of a constant that a parent may have made of a linear weight, or None."""
        for outer in enclosing_paths(path):
            copy = self._copies_in[outer].get(weight.constant.size)
            if name := copy or self._vectors_in[outer].get(weight.width):
                return name
        return None

    def _add(self, use: ConstantUse) -> None:
        """Index one constant by what it could be, under the modules that make or read it."""
        name, shape = use.name.name, use.constant.shape
        reader = use.scope.path if use.scope else ""
        maker = reader if use.name.scope is None else use.name.scope
        if use.is_product_weights and not use.name.may_hide_calls:
            self._copies_in[reader][use.constant.size] = name
            return
        if not use.name.may_hide_calls:
            self._look_ups_in[maker][shape[-1]] = name
            if use.constant.size == max(shape) > 1:
                self._vectors_in[maker][use.constant.size] = name
            return
        if _is_mask(use):
            return
        # A factor of a product may have been split into heads, and repeated for a batch.
        is_factor = use.node.op in PRODUCTS
        widths = _divisors(use.constant.size) if is_factor else _products(shape)
        widths_for_ancestors = widths if is_factor else shape[-1:]
        for path in {reader, maker}:
            self._results_in[path] |= dict.fromkeys(widths, name)
            for outer in enclosing_paths(path):
                self._results_below[outer] |= dict.fromkeys(widths_for_ancestors, name)


def _is_mask(use: ConstantUse) -> bool:
    """Return whether a sample of a constant has too few distinct values to be a layer's result."""
    values = np.asarray(use.constant.data).reshape(-1)
    sample = values[:: max(1, len(values) // _SAMPLE_SIZE)]
    return len(np.unique(sample)) <= _MOST_VALUES_OF_A_MASK


def _products(shape: Iterable[int]) -> set[int]:
    """Return the product of each choice of one or more axes."""
    products: set[int] = set()
    for size in shape:
        products |= {size, *(size * other for other in products)}
    return products


def _divisors(number: int) -> set[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return {*small, *(number // divisor for divisor in small)}
