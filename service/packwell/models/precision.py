"""Says which weights a `precision` narrows, and prepares a graph for its narrow tables."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias, cast, get_args

import numpy as np
from blake3 import blake3

from packwell.cache.records import Request
from packwell.errors import UnsupportedParameter
from packwell.graph.ir import FLOAT32, Graph, Node, Value, Weight, pointwise
from packwell.graph.passes.narrow_tables import retype_tables, row_tables
from packwell.graph.passes.row_fusion import unfuse_lookups
from packwell.operators import Source
from packwell.operators.parameters import invalid_value
from packwell_kernels.datatypes import BFLOAT16, NARROW_FLOATS
from packwell_kernels.gemm.formats.table import PRECISION_FORMATS, WeightFormat
from packwell_kernels.runtime.program import round_up

Precision: TypeAlias = Literal["int8", "bf16"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)

_FEWEST_WEIGHTS = 1 << 14  # A smaller layer, such as a classifier, would save nothing.
_NARROWEST_ROW = 16
_LARGEST_SCALE = 2.0**20  # Beyond it, a number stands for an infinity.
_SCORE_READERS = ("ArgExtreme", "Attention", "MatMul", "RaggedAttention", "Softmax", "TopK")
_TABLE_LAYOUT = "rows1"
_PACKED_AT_ONCE = 1 << 17  # elements


def checked_precision(value: object) -> Precision | None:
    """Return a precision as a user gave it. None leaves the weights as their file has them."""
    if value is not None and not (isinstance(value, str) and value in (*PRECISIONS, "none")):
        raise invalid_value("precision", value, "'int8' or 'bf16', or 'none'")
    return None if value == "none" else cast(Precision, value)


def layer_format(layer: Mapping[str, Any], precision: Precision | None) -> WeightFormat | None:
    """Return the format that a precision gives the layer with these attributes, if any."""
    weights: Source = layer["weights"]
    is_product = layer["kind"] == "fully_connected" and _holds_floats(weights.dtype)
    if precision and is_product and math.prod(weights.shape) >= _FEWEST_WEIGHTS:
        return PRECISION_FORMATS[precision]
    return None


class NarrowTable(NamedTuple):
    """A table that is packed from floats of `dtype`. In int8 each row has a scale, in f32."""

    precision: Precision
    dtype: np.dtype
    shape: tuple[int, ...]
    scales: Value | None

    def request(self, source: Source, read: Callable[[Source], np.ndarray]) -> Request:
        """Return the request for its cache entry, given the bytes of its floats."""

        def pack(packed: np.ndarray) -> None:
            floats, step = read(source).view(self.dtype), max(1, _PACKED_AT_ONCE // self.shape[1])
            for first in range(0, self.shape[0], step):
                rows = floats.reshape(self.shape)[first : first + step].astype(FLOAT32)
                for array, part in zip(self.arrays(packed), self._narrowed(rows), strict=True):
                    array.view(part.dtype).reshape(self.shape[0], -1)[first : first + step] = part

        fields = ["table", self.precision, source.digest, self.dtype.name, self.shape]
        key = blake3(json.dumps(fields, separators=(",", ":")).encode()).hexdigest()
        size = math.prod(self.shape)
        nbytes = round_up(size) + 4 * self.shape[0] if self.scales else 2 * size
        return Request(key, _TABLE_LAYOUT, nbytes, pack, f"a table of {self.shape[0]} rows")

    def arrays(self, packed: np.ndarray) -> list[np.ndarray]:
        """Return the bytes of the rows, and then of any scales."""
        size = math.prod(self.shape)
        return [packed[:size], packed[round_up(size) :]] if self.scales else [packed]

    def _narrowed(self, rows: np.ndarray) -> list[np.ndarray]:
        if not self.scales:
            return [rows.astype(BFLOAT16.numpy)]
        scales = abs(rows).max(1, keepdims=True) / np.float32(127)
        if not scales.max() < _LARGEST_SCALE:
            raise UnsupportedParameter(
                f"the table of shape {list(self.shape)} holds {scales.max() * 127:g}, beside which "
                "8 bits would lose all else in its row: use the precision 'bf16'"
            )
        with np.errstate(all="ignore"):  # A row may be all zeros.
            integers = np.nan_to_num(np.rint(rows / scales)).clip(-127, 127)
        return [integers.astype(np.int8), scales]


def narrow_tables(graph: Graph, precision: Precision | None) -> dict[Value, NarrowTable]:
    """Make a deserialized graph look up its large tables in this precision, and describe them."""
    if not precision:
        return {}
    unfuse_lookups(graph)
    scores = _parts_of_scores(graph)
    tables = {
        table: NarrowTable(precision, table.dtype, table.shape, _scales_for(table, precision))
        for table in row_tables(graph)
        if table.table and _holds_floats(table.dtype) and table.shape[1] >= _NARROWEST_ROW
        if table not in scores and (precision == "int8" or table.dtype == FLOAT32)
    }

    def scaled(gather: Node, result: Value) -> list[Node]:
        table, indices = gather.operands
        scales = Node("Gather", [tables[table].scales, indices], [Value(FLOAT32)], {}, gather.label)
        return [scales, pointwise("mul", [gather.output, scales.output], result, gather.label)]

    if precision == "int8":
        retype_tables(graph, dict.fromkeys(tables, np.dtype(np.int8)), scaled)
    else:
        retype_tables(graph, dict.fromkeys(tables, BFLOAT16.numpy))
    return tables


def _parts_of_scores(graph: Graph) -> set[Value]:
    """Return the values that reach an attention or a choice, with no layer or norm on the way.

    A table among them holds masks or angles, and not embeddings. Rounding could ruin those.
    """
    found: set[Value] = set()
    for node in reversed(graph.nodes):
        functions = {name for name, *_ in node.attributes.get("formula", ())}
        if node.op in _SCORE_READERS or "softmax" in functions or node.bodies:
            found.update(node.operands)
        elif node.op == "Layer" and node.output in found:
            found.update(node.operands[1:])
        elif found.intersection(node.outputs) and not _normalizes(node, functions):
            found.update(value for value in node.operands if node.op != "Shape")
    return found


def _normalizes(node: Node, functions: set[str]) -> bool:
    return node.op.endswith("Normalization") or bool(functions & {"standardize", "unit_rms"})


def _scales_for(table: Value, precision: Precision) -> Value | None:
    return Value(FLOAT32, 2, weight=Weight(0, (table.shape[0], 1))) if precision == "int8" else None


def _holds_floats(dtype: np.dtype) -> bool:
    return dtype == FLOAT32 or dtype in NARROW_FLOATS
