"""ONNX's own cases for every supported operator. An excluded case must be refused."""

import re
import warnings
from collections import defaultdict

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import packwell as pw
from packwell.graph.onnx.translations import TRANSLATIONS

# Each reason, the cases that it excludes, and what their refusal must say.
EXCLUSIONS = {
    "3-D windows": ("test_(maxpool|averagepool|convtranspose)_3d", "1-D and 2-D"),
    "cubic resizing": ("resize.*cubic", "mode 'cubic'"),
    "antialiased resizing": ("resize.*antialias", "antialias 1"),
    "cropping resizes": ("tf_crop_and_resize", "tf_crop_and_resize"),
    "training": ("training", "training_mode"),
    "blocked quantization": ("quantizelinear_blocked", "block_size"),
    "sequences and optionals": (
        "identity_(sequence|opt)|_(if|loop).*_(seq|opt)",
        "only tensors|operator is not",
    ),
    "opsets before 9": ("test_scan_sum$", "opset 8"),
    "types that numpy lacks, and strings": (
        "(?i)bfloat16|float[468]|e[45]m[23]|e8m0|int[24]|string",
        "element type",
    ),
    "arithmetic that f32 and int64 cannot hold": (
        "(add|sub|mul|div|max|min|equal|less|greater|pow.*)_(uint64|float64)|pow_types_int"
        "|logsoftmax_(tied_maxima|.*float64)",
        "element type",
    ),
    "reductions of booleans": ("reduce_m.*_bool", "element type bool"),
}


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from onnx.backend.test.case.node import collect_testcases

        collected = collect_testcases(None)
    by_operator = defaultdict(list)
    for case in collected:
        if len(case.model.graph.node) == 1:
            by_operator[case.model.graph.node[0].op_type].append(case)
    return by_operator


def _array(tensor):
    is_proto = isinstance(tensor, onnx.TensorProto)
    return numpy_helper.to_array(tensor) if is_proto else np.asarray(tensor)


def _check(case, constants):
    """Runs the case with the inputs from position `constants` on as initializers."""
    inputs, outputs = ([_array(tensor) for tensor in side] for side in case.data_sets[0])
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    feeds = dict(zip((info.name for info in model.graph.input), inputs, strict=True))
    for name in list(feeds)[constants:]:
        model.graph.initializer.append(numpy_helper.from_array(feeds.pop(name), name))
    results = pw.Model(model.SerializeToString()).run(feeds)
    for got, want in zip(results.values(), outputs, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), case.name
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, case.rtol, case.atol, err_msg=case.name)
        else:
            np.testing.assert_array_equal(got, want, case.name)


@pytest.mark.parametrize("operator", sorted(TRANSLATIONS))
def test_operator(cases, operator):
    passed = 0
    for case in cases[operator]:
        refusals = [says for names, says in EXCLUSIONS.values() if re.search(names, case.name)]
        if refusals:
            with pytest.raises(pw.UnsupportedParameter, match="|".join(refusals)):
                pw.Model(case.model.SerializeToString())
                pytest.fail(f"{case.name} is excluded, but was not refused")
            continue
        # Everything at run time, then the usual form with constant weights, then all folded.
        for constants in {len(case.model.graph.input), 1, 0}:
            try:
                _check(case, constants)
            except pw.Error as error:
                pytest.fail(f"{case.name}: {error}")
        passed += 1
    assert passed
