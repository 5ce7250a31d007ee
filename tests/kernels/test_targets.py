"""Every target's code uses its vector instructions, whether or not this CPU can run it."""

import re

import numpy as np
import pytest

import packwell as pw
from packwell_kernels.datatypes import DATATYPES
from packwell_kernels.geometry import Window
from packwell_kernels.spatial import pooling, resize, unpooling
from packwell_kernels.spatial.sliding_window import SlidingWindow
from packwell_kernels.targets import DETECTED_TARGETS, HOST_ARCHITECTURE, TARGETS

VECTORS = {"avx512": "zmm", "avx512bw": "zmm", "avx2": "ymm", "neon": r"(\.4s|\.8h|\.16b|\bq\d)"}
VECTORS["amx"] = "zmm"
VECTORS["generic"] = {"x86_64": "xmm", "aarch64": VECTORS["neon"]}[HOST_ARCHITECTURE]
FLOAT_PRODUCTS = {"avx512": "vfmadd", "avx512bw": "vfmadd", "avx2": "vfmadd", "neon": "fmla"}
FLOAT_PRODUCTS["amx"] = "vfmadd"
INTEGER_PRODUCTS = {
    "amx": "tdpbusd",
    "avx512": "vpdpbusd",
    "avx512bw": "vpmaddwd",
    "avx2": "vpmaddwd",
    "neon": "sdot",
}

pytestmark = [
    pytest.mark.parametrize("name", [row.name for row in DETECTED_TARGETS]),
    pytest.mark.parametrize("dtype", DATATYPES),
]


def assembly(kernel):
    text = kernel.assembly()
    # A call would be a helper of the compiler's runtime, which the JIT may not be able to find.
    assert not re.search(r"(?<!%)\b(callq?|blr?)\s", text)
    return text


def kernels(name, dtype, shape, **parameters):
    if DATATYPES[dtype].quantized:
        parameters |= {"input_scale": 1, "weights_scale": 1, "output_scale": 1}
    weights = np.ones(shape, DATATYPES[dtype].numpy)
    return pw.Convolution2D(weights, dtype=dtype, target=name, **parameters)._packed.kernels


@pytest.mark.breadth
def test_dense_filters(name, dtype):
    product, *others = map(assembly, kernels(name, dtype, (64, 3, 3, 16)))
    products = INTEGER_PRODUCTS if DATATYPES[dtype].quantized else FLOAT_PRODUCTS
    instruction = products.get(name, "(mul|mla|madd)")
    assert len(re.findall(f"{instruction}.*({VECTORS[name]}|tmm)", product)) >= 12
    assert all(re.search(VECTORS[name], other) for other in others)


@pytest.mark.breadth
def test_channelwise_operators(name, dtype):
    target, row = TARGETS[name], DATATYPES[dtype]
    reducers = pooling._Maximum(row), pooling._Average(row), pooling._Argmax(row)
    lanes = target.lanes * 4 // row.size, target.lanes, target.lanes
    for kernel in [
        *kernels(name, dtype, (32, 1, 1, 1), groups=32),
        *(
            SlidingWindow(target, r, (Window(1),) * 2, n).kernel
            for r, n in zip(reducers, lanes, strict=True)
        ),
        unpooling.unpool(target, row),
        resize.resize(target, row, False),
        resize.resize(target, row, True),
    ]:
        assert re.search(VECTORS[name], assembly(kernel)), kernel.symbol
