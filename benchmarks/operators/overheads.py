"""Times what a run costs beside its arithmetic: the call itself, and denormal numbers."""

from collections.abc import Callable
from functools import partial

import numpy as np

import packwell as pw
from benchmarks.operators.layers import operator_for
from benchmarks.operators.workloads import SETS
from benchmarks.timing import print_table, race

_REPEATS = 100  # so that the clock's own cost does not count
_DENORMAL = 1e-39


def _repeated(call: Callable[..., object], *inputs: object, out: object) -> Callable[[], None]:
    def repeat() -> None:
        for _ in range(_REPEATS):
            call(*inputs, out=out)

    return repeat


def calls() -> None:
    """Time calls on a tiny image, beside `numpy.add`."""
    x, weights = np.ones((1, 2, 2, 8), np.float32), np.ones((8, 2, 2, 8), np.float32)
    contenders = {"numpy.add": _repeated(np.add, x, x, out=x.copy())}
    for operator in (pw.Deconvolution2D(weights, stride=2), pw.MaxPooling2D(2)):
        name, y = type(operator).__name__, operator(x)
        contenders[f"{name}, plan.run"] = _repeated(operator.setup(x.shape).run, x, out=y)
        contenders[f"{name}, called"] = _repeated(operator, x, out=y)
        checked = operator.setup(x.shape)
        checked._direct = None
        contenders[f"{name}, without the fast path"] = _repeated(checked.run, x, out=y)
    seconds = race(contenders)
    print("\nA call on a 2 x 2 x 8 image, its arithmetic included\n")
    print_table(
        ["Call", "Microseconds", "Times numpy.add"],
        (
            [name, f"{time / _REPEATS * 1e6:.2f}", f"{time / seconds['numpy.add']:.2f}"]
            for name, time in seconds.items()
        ),
    )


def denormals() -> None:
    """Time layers on denormal inputs and on denormal weights."""
    rows, pool = [], pw.ThreadPool(1)
    for layer in (SETS["deconvolution"][2], *SETS["convolution"][:2], *SETS["channelwise"][::7]):
        x, weights, bias = layer.tensors(np.float32)
        image, y = x.copy(), np.empty(layer.output_shape, np.float32)
        tiny = x * np.float32(_DENORMAL)
        normal, denormal = (
            operator_for(layer, "f32", weights * np.float32(scale), bias).setup(x.shape, pool=pool)
            for scale in (1, _DENORMAL)
        )
        runs = {"normal": (normal, image), "inputs": (normal, tiny), "weights": (denormal, image)}
        usual, *others = race(
            {name: partial(plan.run, image, out=y) for name, (plan, image) in runs.items()}
        ).values()
        rows.append([layer.name, *(f"{time / usual:.2f}" for time in others)])
    print("\nThe time with denormal values, over the time without\n")
    print_table(["Layer", "Inputs", "Weights"], rows)


if __name__ == "__main__":
    calls()
    denormals()
