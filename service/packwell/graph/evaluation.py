"""Computes a node whose inputs are all constants. It is the passes' only way into lowering."""

from functools import cache

import numpy as np

from packwell.graph.ir import Node
from packwell.graph.lowering.dispatch import lower
from packwell.graph.lowering.numpy.constant_folder import ConstantFolder
from packwell.graph.lowering.views import View
from packwell.operators.budget import Meter
from packwell.operators.parameters import error_context


class Evaluator:
    """Evaluates nodes in NumPy, and charges their memory and work to a meter."""

    def __init__(self, meter: Meter) -> None:
        self._folder = ConstantFolder(meter)
        # A view copies an array that is not in C order, which should happen once for each constant.
        self._view_of = cache(lambda value: View.of(value.data))

    def evaluate(self, node: Node) -> list[np.ndarray]:
        """Return the outputs, in C order, of a foldable node whose inputs are constants."""
        inputs = [None if value is None else self._view_of(value) for value in node.inputs]
        outputs = lower(self._folder, node, inputs)
        with error_context(node.label):
            return [self._folder.arranged(view).array() for view in outputs]
