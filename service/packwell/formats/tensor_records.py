"""Records where the passes have put a file's named tensors, so that fine-tunes can replace them."""

from collections.abc import Iterator, Mapping

from packwell.graph.conversions import Conversion, Role
from packwell.graph.ir import Graph, Value
from packwell.graph.learnt_constants import learnt_constants
from packwell.graph.origins import TensorRecord
from packwell.graph.passes.fused_layer import FusedLayer


def tensor_records(graph: Graph, names: Mapping[Value, str]) -> Iterator[TensorRecord[Value]]:
    """Yield the named tensors that nothing has read, and that have ended up in one place.

    `graph` has been simplified, and `names` has the constants that it began with.
    """
    learnt = learnt_constants(graph)
    in_graph = {value for each in graph.all_graphs() for value in each.consumers()}
    unread = {value for value in names if not value.was_read}
    for value in learnt:
        if value in unread and not value.conversions:
            yield _record(names[value], value, value)
    for node in graph.all_nodes():
        if node.op != "Layer":
            continue
        for role, value, conversion in _converted(node.origin):
            if value in unread and value.conversions == 1 and value not in in_graph:
                record = _record(names[value], value, node.output)
                record["role"], record["conversion"] = role, list(conversion)
                record["converted"] = converted = node.attributes[role]
                record["is_widened"] = value.is_widened and converted.dtype == value.dtype
                yield record


def _record(name: str, tensor: Value, place: Value) -> TensorRecord[Value]:
    return {
        "name": name,
        "dtype": tensor.stored_dtype.name,
        "shape": tensor.shape,
        "is_widened": tensor.is_widened,
        "must_be_moderate": tensor.must_be_moderate,
        "role": "constant",
        "value": place,
    }


def _converted(fused: FusedLayer) -> Iterator[tuple[Role, Value, Conversion]]:
    yield "weights", fused.given_weights, fused.conversion
    if fused.plain_bias:
        yield "bias", fused.plain_bias.value, fused.plain_bias.conversion
