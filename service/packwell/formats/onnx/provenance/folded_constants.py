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
_SAMPLE = 4096

_Names = defaultdict[str, dict[int, str]]  # of constants, by a module's path and by a number


class FoldedConstants:
    """Indexes computed constants by the modules that make or read them."""

    def __init__(self, uses: Iterable[ConstantUse]) -> None:
        self._results_in: _Names = defaultdict(dict)  # by the lengths that their rows could have
        self._results_below: _Names = defaultdict(dict)
        self._look_ups_in: _Names = defaultdict(dict)
        self._copies_in: _Names = defaultdict(dict)  # by their sizes
        self._vectors_in: _Names = defaultdict(dict)
        for use in uses:
            if use.name.is_computed and not use.name.parameters:
                self._add(use)

    def hiding(self, path: str, weight: ConstantUse) -> str | None:
        """Return the name of a constant that may hold a use of the module with this weight."""
        around, width = list(enclosing_paths(path)), weight.width
        found = [self._results_in[each].get(width) for each in around]
        if weight.is_product_weights:
            found += [self._results_below[parent].get(width) for parent in around[:1]]
        else:
            found += [self._copies_in[each].get(weight.constant.size) for each in around]
        if weight.node.op == "Gather":
            found += [self._look_ups_in[each].get(width) for each in (path, *around)]
        return next(filter(None, found), None)

    def computed_from(self, path: str, weight: ConstantUse) -> str | None:
        """Return the name of a constant that a parent may have computed from a linear weight."""
        for outer in enclosing_paths(path):
            copy = self._copies_in[outer].get(weight.constant.size)
            if name := copy or self._vectors_in[outer].get(weight.width):
                return name
        return None

    def _add(self, use: ConstantUse) -> None:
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
        for path in {reader, maker}:
            self._results_in[path] |= dict.fromkeys(widths, name)
            for outer in enclosing_paths(path):
                self._results_below[outer] |= dict.fromkeys(
                    widths if is_factor else shape[-1:], name
                )


def _is_mask(use: ConstantUse) -> bool:
    values = np.asarray(use.constant.data).reshape(-1)
    sample = values[:: max(1, len(values) // _SAMPLE)]
    return len(np.unique(sample)) <= _MOST_VALUES_OF_A_MASK


def _products(shape: Iterable[int]) -> set[int]:
    """Return the product of each choice of one or more axes."""
    products: set[int] = set()
    for size in shape:
        products |= {size, *(size * other for other in products)}
    return products


def _divisors(number: int) -> set[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return {*small, *(number // each for each in small)}
