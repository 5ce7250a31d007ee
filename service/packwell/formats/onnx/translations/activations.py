"""The activations that recurrent and fused operators name in their attributes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from packwell.errors import UnsupportedParameter
from packwell.graph.ir import Value


def elu(x: Value, alpha: float = 1.0) -> list[Any]:
    return ["where", ["less", x, 0], ["affine", ["exp", x], alpha, -alpha], x]


def _selu(x: Value, alpha: float, gamma: float) -> list[Any]:
    return ["mul", ["where", ["less", x, 0], ["mul", ["expm1", x], alpha], x], gamma]


class Activation(NamedTuple):
    """One that another operator names in an attribute."""

    formula: Callable[..., list[Any]]
    defaults: Sequence[float] = ()  # of its alpha and its beta or gamma, if it takes them


_ACTIVATIONS = {
    **{
        name: Activation(partial(lambda *term: [*term], name))
        for name in ("relu", "sigmoid", "softplus", "tanh")
    },
    "affine": Activation(lambda *given: ["affine", *given], (1.0, 0.0)),
    "clip": Activation(lambda *given: ["clamp", *given], (-np.inf, np.inf)),
    "elu": Activation(elu, (1.0,)),
    "hardsigmoid": Activation(lambda *given: ["hard_sigmoid", *given], (0.2, 0.5)),
    "hardswish": Activation(lambda x: ["hard_swish", x]),
    "leakyrelu": Activation(lambda *given: ["prelu", *given], (0.01,)),
    "parametricsoftplus": Activation(
        lambda x, alpha, beta: ["mul", ["softplus", ["mul", x, beta]], alpha], (1.0, 1.0)
    ),
    "scaledtanh": Activation(lambda x, a, b: ["mul", ["tanh", ["mul", x, b]], a], (1.0, 1.0)),
    "selu": Activation(_selu, (1.6732632423543772, 1.0507009873554805)),
    "softsign": Activation(lambda x: ["div", x, ["add", ["abs", x], 1]]),
    "thresholdedrelu": Activation(lambda x, alpha: ["where", ["less", alpha, x], x, 0], (1.0,)),
}


def activation(name: str, *parameters: Iterator[float]) -> Callable[[Any], list[Any]]:
    """Look one up. It takes the next alpha and beta from `parameters`, if it needs them."""
    if (found := _ACTIVATIONS.get(name.lower())) is None:
        raise UnsupportedParameter(f"the activation {name!r} is not supported")
    numbers = list(map(next, parameters, found.defaults))
    return lambda x: found.formula(x, *numbers)
