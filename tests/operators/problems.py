"""A convolution or a deconvolution as a value that knows its right answer."""

from dataclasses import dataclass

import numpy as np

import packwell as pw
from tests.operators.checks import (
    TOLERANCES,
    TYPES,
    assert_matches,
    guarded_runs,
    random_tensor,
    value_range,
    widened,
)
from tests.support import reference
from tests.support.guard import GuardedWeights


@dataclass(frozen=True)
class Problem:
    transposed: bool
    shapes: tuple  # (batch, height, width) of each setup
    group_in: int
    group_out: int
    kernel: tuple
    stride: tuple = (1, 1)
    dilation: tuple = (1, 1)
    padding: tuple = (0, 0, 0, 0)
    groups: int = 1
    adjustment: tuple = (0, 0)
    input_pixel_stride: int | None = None
    output_pixel_stride: int | None = None
    clamp: tuple = (0, 255)  # within the range of the unclamped result
    bias: bool = True
    seed: int = 0

    def check(self, dtype, pools):
        rng = np.random.default_rng(self.seed)
        outputs = self.groups * self.group_out
        weights = random_tensor(rng, (outputs, *self.kernel, self.group_in), dtype)
        inputs = [random_tensor(rng, (*s, self.groups * self.group_in), dtype) for s in self.shapes]
        prepare = self._floats if TOLERANCES[dtype] else self._integers
        bias, parameters, results = prepare(rng, dtype, weights, inputs)
        operator = (pw.Deconvolution2D if self.transposed else pw.Convolution2D)(
            weights,
            bias if self.bias else None,
            stride=self.stride,
            dilation=self.dilation,
            padding=self.padding,
            groups=self.groups,
            dtype=dtype,
            input_pixel_stride=self.input_pixel_stride,
            output_pixel_stride=self.output_pixel_stride,
            cache=GuardedWeights(),
            **parameters,
        )
        options = {"adjustment": self.adjustment} if self.transposed else {}
        for x, result in zip(inputs, results, strict=True):
            expected = np.clip(result, parameters.get("output_min"), parameters.get("output_max"))
            x = widened(x, self.input_pixel_stride)
            for (actual,) in guarded_runs(operator, [x], pools, **options):
                assert actual.shape[3] == (self.output_pixel_stride or outputs)
                assert_matches(actual, expected, TOLERANCES[dtype], value_range(result))
        return operator

    def _sums(self, x, weights, bias):
        geometry = self.stride, self.dilation, self.padding, self.groups
        if self.transposed:
            return (
                reference.deconvolution(x, weights, *geometry, self.adjustment) + bias * self.bias
            )
        return reference.convolution(x, weights, *geometry) + bias * self.bias

    def _floats(self, rng, dtype, weights, inputs):
        bias = random_tensor(rng, len(weights), dtype)
        results = [self._sums(x, weights, bias) for x in inputs]
        if self.clamp == (0, 255):
            return bias, {}, results
        low, span = results[0].min(initial=0), value_range(results[0]) or 1
        bounds = [low + span * end / 255 for end in self.clamp]
        return bias, {"output_min": bounds[0], "output_max": bounds[1]}, results

    def _integers(self, rng, dtype, weights, inputs):
        lowest, count = int(np.iinfo(TYPES[dtype]).min), len(weights)
        bias = rng.integers(-10_000, 10_000, count, np.int32)
        input_zero, output_zero = (lowest + int(n) for n in rng.integers(64, 192, 2))
        # The seed picks symmetric weights, one zero point, or one for each channel.
        zeros = [np.array([128]), rng.integers(0, 256, 1), rng.integers(0, 256, count)]
        zeros = lowest + zeros[self.seed % 3]
        centred = weights - zeros.reshape(-1, 1, 1, 1)
        sums = [self._sums(x.astype(np.int64) - input_zero, centred, bias) for x in inputs]
        scales = rng.uniform(0.5, 1, count if self.seed % 2 else 1)
        output_scale = 0.25 * max(1, np.abs(sums[0]).max(initial=0)) / 200
        parameters = {
            "input_scale": 0.25,
            "weights_scale": scales,
            "output_scale": output_scale,
            "input_zero_point": input_zero,
            "weights_zero_point": zeros,
            "output_zero_point": output_zero,
            "output_min": lowest + self.clamp[0],
            "output_max": lowest + self.clamp[1],
        }
        scaling = 0.25 * scales / output_scale, output_zero, lowest, lowest + 255
        return bias, parameters, [reference.requantize(each, *scaling) for each in sums]
