"""Gives formulas for the activations that recurrent and fused operators name in attributes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from packwell.errors import UnsupportedParameter
from packwell.graph.ir import Value


def _function(name: str) -> Callable[..., list[Any]]:
    return lambda *arguments: [name, *arguments]


def elu(x: Value, alpha: float = 1.0) -> list[Any]:
    return ["where", ["less", x, 0], ["affine", ["exp", x], alpha, -alpha], x]


def _selu(x: Value, alpha: float, gamma: float) -> list[Any]:
    return ["mul", ["where", ["less", x, 0], ["mul", ["expm1", x], alpha], x], gamma]


class Activation(NamedTuple):
    """An activation's formula, which takes the input and then the parameters."""

    formula: Callable[..., list[Any]]
    defaults: Sequence[float] = ()  # one for each parameter: alpha, and then beta or gamma


_ACTIVATIONS = {
    **{name: Activation(_function(name)) for name in ("relu", "sigmoid", "softplus", "tanh")},
    "affine": Activation(_function("affine"), (1.0, 0.0)),
    "clip": Activation(_function("clamp"), (-np.inf, np.inf)),
    "elu": Activation(elu, (1.0,)),
    "hardsigmoid": Activation(_function("hard_sigmoid"), (0.2, 0.5)),
    "hardswish": Activation(_function("hard_swish")),
    "leakyrelu": Activation(_function("prelu"), (0.01,)),
    "parametricsoftplus": Activation(
        lambda x, alpha, beta: ["mul", ["softplus", ["mul", x, beta]], alpha], (1.0, 1.0)
    ),
    "scaledtanh": Activation(lambda x, a, b: ["mul", ["tanh", ["mul", x, b]], a], (1.0, 1.0)),
    "selu": Activation(_selu, (1.6732632423543772, 1.0507009873554805)),
    "softsign": Activation(lambda x: ["div", x, ["add", ["abs", x], 1]]),
    "thresholdedrelu": Activation(lambda x, alpha: ["where", ["less", alpha, x], x, 0], (1.0,)),
}


def activation_formula(name: str, *parameters: Iterator[float]) -> Callable[[Any], list[Any]]:
    """Return a function that wraps an expression in the activation of this name.

    `parameters` iterate over the alphas and the betas. The activation takes the next of each only
    if it has that parameter, as ONNX's recurrent operators require.
    """
    activation = _ACTIVATIONS.get(name.lower())
    if activation is None:
        raise UnsupportedParameter(f"the activation {name!r} is not supported")
    pairs = zip(parameters, activation.defaults, strict=False)
    numbers = [next(values, default) for values, default in pairs]
    return lambda x: activation.formula(x, *numbers)
