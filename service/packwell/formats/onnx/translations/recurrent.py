"""RNN, GRU and LSTM: one product for all time steps, then a Scan whose body is the cell."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from packwell.errors import InvalidParameter
from packwell.formats.onnx.translations.activations import activation
from packwell.formats.onnx.translator import Made, Table, Translator
from packwell.graph.ir import INT64, Value

DIRECTIONS = {"forward": [0], "reverse": [1], "bidirectional": [0, 1]}

Product = Callable[[Translator, Value], Value]
"""Multiplies rows by one direction's weights."""


class Cell(NamedTuple):
    """One direction's parameters. Each activation clips its input first, but an LSTM's last."""

    activations: Sequence[Callable[[Any], list[Any]]]
    clip: float | None
    product: Product  # by the recurrent weights
    bias: Value | None

    def gate(self, number: int, x: Any) -> list[Any]:
        clipped = x if self.clip is None else ["clamp", x, -self.clip, self.clip]
        return self.activations[number](clipped)

    def recurrence(self, t: Translator, h: Value) -> Value:
        return with_bias(t, self.product(t, h), self.bias)


def with_bias(t: Translator, x: Value, bias: Value | None) -> Value:
    return t.Add(x, bias) if bias else x


def _rnn_turn(t: Translator, cell: Cell, direction: int, x: Value, h: Value) -> list[Value]:
    return [t.compute(cell.gate(0, t.Add(cell.recurrence(t, h), x)))]


def _gru_turn(
    r: Value,
    linear_before_reset: int,
    t: Translator,
    cell: Cell,
    direction: int,
    x: Value,
    h: Value,
) -> list[Value]:
    x_update, x_reset, x_new = t.apply("Split", 3, x, axis=-1)
    if linear_before_reset:
        h_update, h_reset, h_new = t.apply("Split", 3, cell.recurrence(t, h), axis=-1)
        new: Any = ["affine", cell.gate(0, ["add", x_reset, h_reset]), h_new, x_new]
    else:
        *weights, last = t.apply("Split", 3, t.Gather(r, direction))
        *biases, last_bias = t.apply("Split", 3, cell.bias) if cell.bias else [None]
        gates = t.Gemm(
            h, t.Concat(*weights, axis=0), t.Concat(*biases, axis=0) if biases else None, transB=1
        )
        h_update, h_reset = t.apply("Split", 2, gates, axis=-1)
        kept = t.compute(["mul", cell.gate(0, ["add", x_reset, h_reset]), h])
        new = t.Add(t.Gemm(kept, last, last_bias, transB=1), x_new)
    update, new = cell.gate(0, ["add", x_update, h_update]), cell.gate(1, new)
    return [t.compute(["affine", update, ["sub", h, new], new])]


def lstm_turn(
    peepholes: Value | None,
    input_forget: int,
    t: Translator,
    cell: Cell,
    direction: int,
    x: Value,
    h: Value,
    c: Value,
) -> list[Value]:
    *gates, new = t.apply("Split", 4, t.Add(cell.recurrence(t, h), x), axis=-1)
    peeks = t.apply("Split", 3, t.Gather(peepholes, direction)) if peepholes else None

    def gate(number: int, state: Value) -> list[Any]:
        return cell.gate(
            0, ["affine", peeks[number], state, gates[number]] if peeks else gates[number]
        )

    entering = gate(0, c)
    kept = ["sub", 1, entering] if input_forget else gate(2, c)
    c = t.compute(["affine", kept, c, ["mul", entering, cell.gate(1, new)]])
    return [t.compute(["mul", gate(1, c), cell.activations[2](c)]), c]


def recurrent_layer(
    t: Translator,
    turn: Callable[..., list[Value]],
    defaults: Sequence[str],
    x: Value,
    products: Callable[[int], Sequence[Product]],
    bias: Value | None,
    lengths: Value | None,
    initial: Sequence[Value | None],
    *,
    hidden_size: int | Value,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
) -> Made:
    """`products(direction)` gives those by the input's weights and by the recurrent ones."""
    if direction not in DIRECTIONS:
        raise InvalidParameter(f"direction is {direction!r}, and must be one of {[*DIRECTIONS]}")
    names = activations or [*defaults] * 2
    if len(names) < len(defaults) * len(DIRECTIONS[direction]):
        raise InvalidParameter(f"activations must name {len(defaults)} for each direction")
    parameters = iter(activation_alpha), iter(activation_beta)
    functions = [activation(name, *parameters) for name in names]
    x = t.moved(x, 1, 0) if layout else x
    shape = t.Concat(t.Shape(x, start=1, end=2), t.Reshape(hidden_size, [1]), axis=0)
    zeros = t.Expand(Value.of(0, x.dtype), shape)
    ends = lengths and t.Unsqueeze(t.Cast(lengths, to=INT64), [1])
    live = [t.Less(t.Unsqueeze(t.positions(x, 0), [1, 2]), ends)] if ends else []

    results = []
    for number, backwards in enumerate(DIRECTIONS[direction]):
        biases = t.apply("Split", 2, t.Gather(bias, number)) if bias else [None, None]
        by_input, by_state = products(number)
        cell = Cell(functions[number * len(defaults) :], clip, by_state, biases[1])
        states = [t.Gather(each, number, axis=layout) if each else zeros for each in initial]
        body = partial(_masked_turn, turn, cell, number, len(states))
        *finals, y = t.scan(
            body, states, [with_bias(t, by_input(t, x), biases[0]), *live], backwards
        )
        finals = [t.compute(["where", ends, each, 0], x.dtype) if ends else each for each in finals]
        results.append([t.Unsqueeze(each, [-3]) for each in (y, *finals)])
    made = [
        t.Concat(*each, axis=-3) if each[1:] else each[0] for each in zip(*results, strict=True)
    ]
    return [t.moved(each, -2, 0) for each in made] if layout else made


def _masked_turn(
    turn: Callable[..., list[Value]],
    cell: Cell,
    direction: int,
    count: int,
    t: Translator,
    *given: Value,
) -> list[Value]:
    """Past the end of its sequence, a row keeps its states and its output is zero."""
    states, (x, *live) = given[:count], given[count:]
    made = turn(t, cell, direction, x, *states)
    if not live:
        return [*made, made[0]]
    kept = [t.Where(*live, new, old) for new, old in zip(made, states, strict=True)]
    return [*kept, t.Where(*live, made[0], 0.0)]


def _float_layer(
    turn: Callable[..., list[Value]],
    defaults: Sequence[str],
    t: Translator,
    x: Value,
    w: Value,
    r: Value,
    *others: Value | None,
    **attributes: Any,
) -> Made:
    def product(weights: Value, inner: Translator, rows: Value) -> Value:
        return inner.node("MatMul", rows, weights, transpose_b=1)

    def products(direction: int) -> list[Product]:
        return [partial(product, t.Gather(each, direction)) for each in (w, r)]

    bias, lengths, *initial = [*others, *[None] * 4][: 4 if defaults == LSTM_ACTIVATIONS else 3]
    attributes.setdefault("hidden_size", t.size(r, -1))
    return recurrent_layer(t, turn, defaults, x, products, bias, lengths, initial, **attributes)


def _gru(t: Translator, *inputs: Value, linear_before_reset: int = 0, **attributes: Any) -> Made:
    turn = partial(_gru_turn, inputs[2], linear_before_reset)
    return _float_layer(turn, ("Sigmoid", "Tanh"), t, *inputs, **attributes)


def _lstm(t: Translator, *inputs: Value, input_forget: int = 0, **attributes: Any) -> Made:
    turn = partial(lstm_turn, next(iter(inputs[7:]), None), input_forget)
    return _float_layer(turn, LSTM_ACTIVATIONS, t, *inputs, **attributes)


LSTM_ACTIVATIONS = ("Sigmoid", "Tanh", "Tanh")

TRANSLATIONS: Table = {
    "GRU": _gru,
    "LSTM": _lstm,
    "RNN": partial(_float_layer, _rnn_turn, ("Tanh",)),
}
