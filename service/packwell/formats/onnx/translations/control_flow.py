"""Translates branches and loops, and the sequences of tensors that they carry."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.formats.onnx.translator import BodyImporter, Outputs, Translations, Translator
from packwell.graph.ir import BOOL, FLOAT32, INT64, Port, Value


def _node_with_bodies(
    t: Translator,
    op: str,
    inputs: Sequence[Value | None],
    body_outputs: Sequence[Port],
    **attributes: Any,
) -> Outputs:
    """Add an If, a Loop or a Scan. The values that its bodies capture follow its own inputs."""
    if len(t.outputs) > len(body_outputs):
        raise InvalidParameter(
            f"it has {len(t.outputs)} outputs, and its body gives {len(body_outputs)}"
        )
    types = [port.value for port in body_outputs]
    return t.add_node(op, [*inputs, *t.captured], types, captured=len(t.captured), **attributes)


def _check_types(body_outputs: Sequence[Port], wanted: Sequence[Value], what: str) -> None:
    """Raise unless a body's outputs have the types of `wanted`. The message calls them `what`."""
    actual = [_type_name(port.value) for port in body_outputs]
    expected = [_type_name(value) for value in wanted]
    if actual != expected:
        raise InvalidParameter(f"{what} have the types {actual}, and must have {expected}")


def _type_name(value: Value) -> str:
    return f"sequence of {value.element}" if value.element else value.dtype.name


def _check_stackable(body_outputs: Sequence[Port]) -> None:
    if any(port.value.element for port in body_outputs):
        raise InvalidParameter("a scan output must be a tensor")


def _if(
    t: Translator, condition: Value, *, then_branch: BodyImporter, else_branch: BodyImporter
) -> Outputs:
    then_graph, else_graph = then_branch([]), else_branch([])
    _check_types(
        else_graph.outputs, [port.value for port in then_graph.outputs], "else_branch's outputs"
    )
    return _node_with_bodies(
        t, "If", [condition], then_graph.outputs, then_branch=then_graph, else_branch=else_graph
    )


def _loop(t: Translator, *inputs: Value, body: BodyImporter) -> Outputs:
    carried = [Value(BOOL), *inputs[2:]]  # the condition, and the loop's states
    graph = body([Value(INT64), *carried])
    _check_types(graph.outputs[: len(carried)], carried, "its body's first outputs")
    _check_stackable(graph.outputs[len(carried) :])
    return _node_with_bodies(t, "Loop", inputs, graph.outputs[1:], body=graph)


def _scan(
    t: Translator, *inputs: Value, body: BodyImporter, num_scan_inputs: int, **attributes: Any
) -> Outputs:
    if t.opset < 9:
        raise UnsupportedParameter("its form before opset 9, with a batch axis, is not supported")
    if not 0 < num_scan_inputs <= len(inputs):
        raise InvalidParameter(f"num_scan_inputs is {num_scan_inputs}, of {len(inputs)} inputs")
    graph = body(inputs)
    state_count = len(inputs) - num_scan_inputs
    _check_stackable(graph.outputs)
    _check_types(graph.outputs[:state_count], inputs[:state_count], "its body's first outputs")
    for name, numbers in attributes.items():
        count = num_scan_inputs if "input" in name else len(graph.outputs) - state_count
        if len(numbers) != count:
            raise InvalidParameter(f"{name} {numbers} must be {count} numbers")
    attributes["num_scan_inputs"] = num_scan_inputs
    return _node_with_bodies(t, "Scan", inputs, graph.outputs, body=graph, **attributes)


def _sequence_node(
    t: Translator, op: str, element: np.dtype | None, *inputs: Value | None, **attributes: Any
) -> Outputs:
    """Add a node whose output is a sequence of tensors of type `element`."""
    return t.add_node(op, inputs, [Value(np.dtype(object), element=element)], **attributes)


def _insert(t: Translator, sequence: Value, x: Value, position: Value | None = None) -> Outputs:
    if x.dtype != sequence.element:
        raise InvalidParameter(f"a sequence of {sequence.element} cannot take {x.dtype}")
    return _sequence_node(t, "SequenceInsert", x.dtype, sequence, x, position)


def _from_tensors(op: str) -> Callable[..., Outputs]:
    """Return a translation for an operator that makes a sequence out of tensors."""
    return lambda t, x, *others, **attributes: _sequence_node(
        t, op, x.dtype, x, *others, **attributes
    )


def _to_tensor(op: str) -> Callable[..., Outputs]:
    """Return a translation for an operator that makes a tensor out of a sequence."""
    return lambda t, sequence, *others, **attributes: t.add_node(
        op, [sequence, *others], [sequence.element], **attributes
    )


TRANSLATIONS: Translations = {
    "ConcatFromSequence": _to_tensor("ConcatFromSequence"),
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceAt": _to_tensor("SequenceAt"),
    "SequenceConstruct": _from_tensors("SequenceConstruct"),
    "SequenceEmpty": lambda t, dtype=FLOAT32: _sequence_node(t, "SequenceConstruct", dtype),
    "SequenceErase": lambda t, sequence, *position: _sequence_node(
        t, "SequenceErase", sequence.element, sequence, *position
    ),
    "SequenceInsert": _insert,
    "SequenceLength": lambda t, sequence: t.add_node("SequenceLength", [sequence], [INT64]),
    "SplitToSequence": _from_tensors("SplitToSequence"),
}
