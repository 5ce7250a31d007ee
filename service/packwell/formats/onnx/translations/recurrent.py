"""Translates RNN, GRU and LSTM: one product for all time steps, and then a Scan over the cell.

A step function writes one time step. It takes the input `x`, already multiplied by its weights, and
the states, and returns the new states, of which the hidden state `h` is the first.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from packwell.errors import InvalidParameter
from packwell.formats.onnx.translations.activations import activation_formula
from packwell.formats.onnx.translations.layers import with_bias
from packwell.formats.onnx.translator import Outputs, Translations, Translator
from packwell.graph.ir import INT64, Value

LSTM_ACTIVATIONS = ("Sigmoid", "Tanh", "Tanh")
_INPUT_GATE, _OUTPUT_GATE, _FORGET_GATE = range(3)  # their order in an LSTM's weights

# The scans that each direction takes. 1 stands for one that runs backwards.
_DIRECTIONS = {"forward": [0], "reverse": [1], "bidirectional": [0, 1]}

Product = Callable[[Translator, Value], Value]
"""A function that multiplies rows by one direction's weights."""


class Cell(NamedTuple):
    """Holds the activations and the recurrent weights of one direction."""

    activations: Sequence[Callable[[Any], list[Any]]]
    clip: float | None
    product: Product  # by the recurrent weights
    bias: Value | None

    def gate(self, number: int, x: Any) -> list[Any]:
        """Return the formula that clips `x`, and applies the activation of this number."""
        clipped = x if self.clip is None else ["clamp", x, -self.clip, self.clip]
        return self.activations[number](clipped)

    def recurrence(self, t: Translator, h: Value) -> Value:
        """Multiply the hidden state by the recurrent weights, and add their bias."""
        return with_bias(t, self.product(t, h), self.bias)


def _rnn_step(t: Translator, cell: Cell, direction: int, x: Value, h: Value) -> list[Value]:
    return [t.compute(cell.gate(0, t.Add(cell.recurrence(t, h), x)))]


def _gru_step(
    r: Value,
    linear_before_reset: int,
    t: Translator,
    cell: Cell,
    direction: int,
    x: Value,
    h: Value,
) -> list[Value]:
    """Write one step of a GRU. `r` holds the recurrent weights of all directions."""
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
        reset_state = t.compute(["mul", cell.gate(0, ["add", x_reset, h_reset]), h])
        new = t.Add(t.Gemm(reset_state, last, last_bias, transB=1), x_new)
    update = cell.gate(0, ["add", x_update, h_update])
    new = cell.gate(1, new)
    return [t.compute(["affine", update, ["sub", h, new], new])]


def lstm_step(
    peepholes: Value | None,
    input_forget: int,
    t: Translator,
    cell: Cell,
    direction: int,
    x: Value,
    h: Value,
    c: Value,
) -> list[Value]:
    """Write one step of an LSTM. Only its last activation takes an input that is not clipped."""
    *gates, candidate = t.apply("Split", 4, t.Add(cell.recurrence(t, h), x), axis=-1)
    peephole_weights = t.apply("Split", 3, t.Gather(peepholes, direction)) if peepholes else None

    def gate(number: int, state: Value) -> list[Any]:
        if peephole_weights:
            return cell.gate(0, ["affine", peephole_weights[number], state, gates[number]])
        return cell.gate(0, gates[number])

    input_gate = gate(_INPUT_GATE, c)
    forget_gate = ["sub", 1, input_gate] if input_forget else gate(_FORGET_GATE, c)
    c = t.compute(["affine", forget_gate, c, ["mul", input_gate, cell.gate(1, candidate)]])
    return [t.compute(["mul", gate(_OUTPUT_GATE, c), cell.activations[2](c)]), c]


def recurrent_layer(
    t: Translator,
    step: Callable[..., list[Value]],
    default_activations: Sequence[str],
    x: Value,
    products: Callable[[int], Sequence[Product]],
    bias: Value | None,
    lengths: Value | None,
    initial_states: Sequence[Value | None],
    *,
    hidden_size: int | Value,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
) -> Outputs:
    """Translate a recurrent operator, and return all its hidden states and then its last states.

    `products(direction)` returns two functions, which multiply by the input weights and by the
    recurrent weights of that direction.
    """
    if direction not in _DIRECTIONS:
        raise InvalidParameter(f"direction is {direction!r}, and must be one of {[*_DIRECTIONS]}")
    names = activations or [*default_activations] * 2
    if len(names) < len(default_activations) * len(_DIRECTIONS[direction]):
        raise InvalidParameter(
            f"activations must name {len(default_activations)} for each direction"
        )
    parameters = iter(activation_alpha), iter(activation_beta)
    functions = [activation_formula(name, *parameters) for name in names]
    x = t.move_axis(x, 1, 0) if layout else x
    shape = t.Concat(t.Shape(x, start=1, end=2), t.Reshape(hidden_size, [1]), axis=0)
    zeros = t.Expand(Value.of(0, x.dtype), shape)
    ends = lengths and t.Unsqueeze(t.Cast(lengths, to=INT64), [1])
    in_sequence = [t.Less(t.Unsqueeze(t.positions(x, 0), [1, 2]), ends)] if ends else []

    results = []
    for number, backwards in enumerate(_DIRECTIONS[direction]):
        biases = t.apply("Split", 2, t.Gather(bias, number)) if bias else [None, None]
        by_input, by_state = products(number)
        cell = Cell(functions[number * len(default_activations) :], clip, by_state, biases[1])
        states = [
            t.Gather(state, number, axis=layout) if state else zeros for state in initial_states
        ]
        body = partial(_masked_step, step, cell, number, len(states))
        *finals, y = t.scan(
            body, states, [with_bias(t, by_input(t, x), biases[0]), *in_sequence], backwards
        )
        if ends:  # A sequence of length 0 has states of zeros.
            finals = [t.compute(["where", ends, state, 0], x.dtype) for state in finals]
        results.append([t.Unsqueeze(result, [-3]) for result in (y, *finals)])
    outputs = results[0]
    if len(results) > 1:
        outputs = [t.Concat(*both, axis=-3) for both in zip(*results, strict=True)]
    return [t.move_axis(output, -2, 0) for output in outputs] if layout else outputs


def _masked_step(
    step: Callable[..., list[Value]],
    cell: Cell,
    direction: int,
    state_count: int,
    t: Translator,
    *body_inputs: Value,
) -> list[Value]:
    """Write a Scan's body, which returns the new states and then the step's output.

    Past the end of its sequence, a row keeps its states and its output is zero.
    """
    states = body_inputs[:state_count]
    x, *in_sequence = body_inputs[state_count:]
    new_states = step(t, cell, direction, x, *states)
    if not in_sequence:
        return [*new_states, new_states[0]]
    kept = [t.Where(*in_sequence, new, old) for new, old in zip(new_states, states, strict=True)]
    return [*kept, t.Where(*in_sequence, new_states[0], 0.0)]


def _float_layer(
    step: Callable[..., list[Value]],
    default_activations: Sequence[str],
    t: Translator,
    x: Value,
    w: Value,
    r: Value,
    *others: Value | None,
    **attributes: Any,
) -> Outputs:
    """Translate a standard recurrent operator, with input weights `w` and recurrent weights `r`."""

    def product(weights: Value, inner: Translator, rows: Value) -> Value:
        return inner.node("MatMul", rows, weights, transpose_b=1)

    def products(direction: int) -> list[Product]:
        return [partial(product, t.Gather(weights, direction)) for weights in (w, r)]

    bias, lengths, h, c, *_ = *others, None, None, None, None
    initial_states = [h, c] if default_activations == LSTM_ACTIVATIONS else [h]
    attributes.setdefault("hidden_size", t.size(r, -1))
    return recurrent_layer(
        t, step, default_activations, x, products, bias, lengths, initial_states, **attributes
    )


def _gru(t: Translator, *inputs: Value, linear_before_reset: int = 0, **attributes: Any) -> Outputs:
    step = partial(_gru_step, inputs[2], linear_before_reset)
    return _float_layer(step, ("Sigmoid", "Tanh"), t, *inputs, **attributes)


def _lstm(t: Translator, *inputs: Value, input_forget: int = 0, **attributes: Any) -> Outputs:
    peepholes = inputs[7] if len(inputs) > 7 else None
    step = partial(lstm_step, peepholes, input_forget)
    return _float_layer(step, LSTM_ACTIVATIONS, t, *inputs, **attributes)


TRANSLATIONS: Translations = {
    "GRU": _gru,
    "LSTM": _lstm,
    "RNN": partial(_float_layer, _rnn_step, ("Tanh",)),
}
