"""The operators by their definitions, in float64. Nothing here comes from packwell."""

from fractions import Fraction
from itertools import product

import numpy as np


def _tap_products(x, weights, groups):
    """For each tap, what every input pixel contributes through it."""
    grouped = x.astype(np.float64).reshape(*x.shape[:3], groups, 1, x.shape[3] // groups)
    for ky, kx in np.ndindex(weights.shape[1:3]):
        tap = weights[:, ky, kx].astype(np.float64).reshape(groups, -1, weights.shape[3])
        yield ky, kx, (grouped @ tap.transpose(0, 2, 1)).reshape(*x.shape[:3], len(weights))


def deconvolution(x, weights, stride, dilation, padding, groups=1, adjustment=(0, 0)):
    (sy, sx), (dy, dx), (top, right, bottom, left) = stride, dilation, padding
    batch, height, width, _ = x.shape
    full_height = sy * (height - 1) + adjustment[0] + (weights.shape[1] - 1) * dy + 1
    full_width = sx * (width - 1) + adjustment[1] + (weights.shape[2] - 1) * dx + 1
    y = np.zeros((batch, full_height, full_width, len(weights)))
    for ky, kx, products in _tap_products(x, weights, groups):
        y[:, ky * dy :: sy, kx * dx :: sx][:, :height, :width] += products
    return y[:, top : full_height - bottom, left : full_width - right]


def _pad(x, padding, value=0.0):
    top, right, bottom, left = padding
    sides = (0, 0), (top, bottom), (left, right), (0, 0)
    return np.pad(x.astype(np.float64), sides, constant_values=value)


def convolution(x, weights, stride, dilation, padding, groups=1):
    (sy, sx), (dy, dx), x = stride, dilation, _pad(x, padding)
    height = (x.shape[1] - (weights.shape[1] - 1) * dy - 1) // sy + 1
    width = (x.shape[2] - (weights.shape[2] - 1) * dx - 1) // sx + 1
    return sum(
        products[:, ky * dy :: sy, kx * dx :: sx][:, :height, :width]
        for ky, kx, products in _tap_products(x, weights, groups)
    )


def requantize(sums, multiplier, zero_point, low, high):
    scaled = sums.astype(np.int32).astype(np.float32) * np.float32(multiplier)
    return np.clip(np.rint(scaled).astype(np.float64) + zero_point, low, high)


def pooling_windows(length, size, stride, dilation, before, after, ceil_mode):
    """Along one axis, the coordinates of each window."""
    room = Fraction(length + before + after - (size - 1) * dilation - 1, stride)
    count = (room.__ceil__() if ceil_mode else room.__floor__()) + 1
    if ceil_mode and (count - 1) * stride >= before + length:
        count -= 1
    return [[o * stride - before + k * dilation for k in range(size)] for o in range(count)]


def pool(x, rows, columns, reduce):
    """`reduce(values [tap, batch, channel], their (ky, kx), window rows, window columns)`."""
    y = np.empty((len(x), len(rows), len(columns), x.shape[3]))
    for (oy, ys), (ox, xs) in product(enumerate(rows), enumerate(columns)):
        taps = [
            (ky, kx)
            for kx, ky in np.ndindex(len(xs), len(ys))
            if 0 <= ys[ky] < x.shape[1] and 0 <= xs[kx] < x.shape[2]
        ]
        values = np.array([x[:, ys[ky], xs[kx]] for ky, kx in taps], np.float64)
        y[:, oy, ox] = reduce(values, taps, ys, xs)
    return y


def unpool(x, index, size, padding, zero):
    top, right, bottom, left = padding
    height, width = x.shape[1] * size[0] - top - bottom, x.shape[2] * size[1] - left - right
    y = np.full((len(x), height, width, x.shape[3]), zero, np.float64)
    for (n, iy, ix, c), local in np.ndenumerate(index):
        across, down = divmod(int(local), size[0])
        oy = min(max(iy * size[0] + down - top, 0), height - 1)
        ox = min(max(ix * size[1] + across - left, 0), width - 1)
        y[n, oy, ox, c] = x[n, iy, ix, c]
    return y


def _resize_matrix(inputs, outputs, mode, fixed_point):
    matrix = np.zeros((outputs, inputs))
    for o in range(outputs):
        place = {
            "half_pixel": Fraction((2 * o + 1) * inputs, 2 * outputs) - Fraction(1, 2),
            "align_corners": Fraction(o * (inputs - 1), max(1, outputs - 1)),
            "tensorflow_legacy": Fraction(o * inputs, outputs),
        }[mode]
        first, weight = divmod(min(max(place, 0), inputs - 1), 1)
        weight = round(weight * 2048) / 2048 if fixed_point else float(weight)
        matrix[o, first] += 1 - weight
        matrix[o, min(first + 1, inputs - 1)] += weight
    return matrix


def resize(x, size, mode):
    integers = x.dtype.kind != "f"
    rows, columns = (_resize_matrix(x.shape[1 + a], size[a], mode, integers) for a in (0, 1))
    y = np.einsum("px,noxc->nopc", columns, np.einsum("oy,nyxc->noxc", rows, x.astype(np.float64)))
    return np.floor(y + 0.5) if integers else y
