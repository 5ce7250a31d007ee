"""Branches and loops, and the sequences that they carry."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.formats.onnx.translator import Body, Made, Table, Translator
from packwell.graph.ir import BOOL, FLOAT32, INT64, Port, Value


def _control_flow(
    t: Translator, op: str, inputs: Sequence[Value | None], made: Sequence[Port], **attributes: Any
) -> Made:
    if len(t.outputs) > len(made):
        raise InvalidParameter(f"it has {len(t.outputs)} outputs, and its body gives {len(made)}")
    types = [port.value for port in made]
    return t.several(op, [*inputs, *t.captured], types, captured=len(t.captured), **attributes)


def _check_types(made: Sequence[Port], wanted: Sequence[Value], what: str) -> None:
    given, rule = (
        [_type_name(value) for value in side] for side in ([p.value for p in made], wanted)
    )
    if given != rule:
        raise InvalidParameter(f"{what} have the types {given}, and must have {rule}")


def _type_name(value: Value) -> str:
    return f"sequence of {value.element}" if value.element else value.dtype.name


def _check_stackable(made: Sequence[Port]) -> None:
    if any(port.value.element for port in made):
        raise InvalidParameter("a scan output must be a tensor")


def _if(t: Translator, condition: Value, *, then_branch: Body, else_branch: Body) -> Made:
    first, second = then_branch([]), else_branch([])
    _check_types(second.outputs, [p.value for p in first.outputs], "else_branch's outputs")
    return _control_flow(t, "If", [condition], first.outputs, then_branch=first, else_branch=second)


def _loop(t: Translator, *inputs: Value, body: Body) -> Made:
    carried = [Value(BOOL), *inputs[2:]]
    graph = body([Value(INT64), *carried])
    _check_types(graph.outputs[: len(carried)], carried, "its body's first outputs")
    _check_stackable(graph.outputs[len(carried) :])
    return _control_flow(t, "Loop", inputs, graph.outputs[1:], body=graph)


def _scan(t: Translator, *inputs: Value, body: Body, num_scan_inputs: int, **lists: Any) -> Made:
    if t.opset < 9:
        raise UnsupportedParameter("its form before opset 9, with a batch axis, is not supported")
    if not 0 < num_scan_inputs <= len(inputs):
        raise InvalidParameter(f"num_scan_inputs is {num_scan_inputs}, of {len(inputs)} inputs")
    graph, carried = body(inputs), len(inputs) - num_scan_inputs
    _check_stackable(graph.outputs)
    _check_types(graph.outputs[:carried], inputs[:carried], "its body's first outputs")
    for name, numbers in lists.items():
        count = num_scan_inputs if "input" in name else len(graph.outputs) - carried
        if len(numbers) != count:
            raise InvalidParameter(f"{name} {numbers} must be {count} numbers")
    lists["num_scan_inputs"] = num_scan_inputs
    return _control_flow(t, "Scan", inputs, graph.outputs, body=graph, **lists)


def _sequence(
    t: Translator, op: str, element: np.dtype | None, *inputs: Value | None, **given: Any
) -> Made:
    return t.several(op, inputs, [Value(np.dtype(object), element=element)], **given)


def _insert(t: Translator, items: Value, x: Value, position: Value | None = None) -> Made:
    if x.dtype != items.element:
        raise InvalidParameter(f"a sequence of {items.element} cannot take {x.dtype}")
    return _sequence(t, "SequenceInsert", x.dtype, items, x, position)


def _from_tensors(op: str) -> Callable[..., Made]:
    return lambda t, x, *others, **given: _sequence(t, op, x.dtype, x, *others, **given)


def _to_tensor(op: str) -> Callable[..., Made]:
    return lambda t, items, *others, **given: t.several(
        op, [items, *others], [items.element], **given
    )


TRANSLATIONS: Table = {
    "ConcatFromSequence": _to_tensor("ConcatFromSequence"),
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceAt": _to_tensor("SequenceAt"),
    "SequenceConstruct": _from_tensors("SequenceConstruct"),
    "SequenceEmpty": lambda t, dtype=FLOAT32: _sequence(t, "SequenceConstruct", dtype),
    "SequenceErase": lambda t, items, *at: _sequence(t, "SequenceErase", items.element, items, *at),
    "SequenceInsert": _insert,
    "SequenceLength": lambda t, items: t.several("SequenceLength", [items], [INT64]),
    "SplitToSequence": _from_tensors("SplitToSequence"),
}
