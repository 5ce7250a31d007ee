"""All of ONNX's node conformance cases: each passes, is refused at load, or is itself wrong."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import packwell as pw
from tests.graph.models import reference
from tests.support.paths import ROOT

_PARTS = 12

# Each reason, the cases that it excludes, and what their refusal must say.
REFUSED = {
    "the narrowest types, and strings": (
        "(?i)float(4|6(?!4)|8)|e[45]m[23]|e8m0|int[24]|string|strnorm|regex",
        "element type",
    ),
    "training": ("training|adagrad|adam|momentum", "training"),
    "sequences as inputs or outputs, and optionals": (
        "identity_(sequence|opt)|_(if|loop).*_(seq|opt)|test_optional|sequence_(map|insert)|to_seq",
        "only tensors|Optional",
    ),
    "classical machine learning, and decoding": (
        "ai_onnx_ml|tfidf|image_decoder|dequantizepacked",
        "operator is not supported",
    ),
    "previews": ("flexattention(?!.*expanded)", "operator is not supported"),
    "a scatter's mean": ("scatter.*mean", "reduction 'mean'"),
    "old opsets": ("test_scan_sum$|test_not_[234]d$", "opset"),
}
# Their expected values are no result of their own graphs. A test below shows that for each.
RANDOM = "test_bernoulli"
IMPRECISE_EXPANSION = "test_logsoftmax_small_log_probability.*expanded(_ver18)?$"
OVERHANG_COUNTED = "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
WRONG = f"{RANDOM}|{IMPRECISE_EXPANSION}|{OVERHANG_COUNTED}"


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from onnx.backend.test.case.node import collect_testcases

        return collect_testcases(None)


def _named(cases, pattern):
    found = [case for case in cases if re.search(pattern, case.name)]
    assert found
    return found


def _refusals(case):
    return [says for names, says in REFUSED.values() if re.search(names, case.name)]


def _array(tensor):
    is_proto = isinstance(tensor, onnx.TensorProto)
    return numpy_helper.to_array(tensor) if is_proto else np.asarray(tensor)


def _data(case):
    inputs, outputs = ([_array(tensor) for tensor in side] for side in case.data_sets[0])
    return dict(zip((info.name for info in case.model.graph.input), inputs, strict=True)), outputs


def _run(case, constants=None):
    """Runs the case with the inputs from position `constants` on as initializers."""
    model, (feeds, _) = onnx.ModelProto(), _data(case)
    model.CopyFrom(case.model)
    for name in [] if constants is None else list(feeds)[constants:]:
        model.graph.initializer.append(numpy_helper.from_array(feeds.pop(name), name))
    return list(pw.Model(model.SerializeToString()).run(feeds).values())


def _assert_close(case, results, expected):
    for got, want in zip(results, expected, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), case.name
        if want.dtype.name == "bfloat16":  # ONNX's own runner allows it two steps, in any case.
            got, want = got.astype(np.float32), want.astype(np.float32)
            np.testing.assert_allclose(
                got, want, max(case.rtol, 2**-6), case.atol, err_msg=case.name
            )
        elif want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, case.rtol, case.atol, err_msg=case.name)
        else:
            np.testing.assert_array_equal(got, want, case.name)


@pytest.mark.breadth
@pytest.mark.parametrize("part", range(_PARTS))
def test_cases(cases, part):
    for case in cases[len(cases) * part // _PARTS : len(cases) * (part + 1) // _PARTS]:
        if refusals := _refusals(case):
            with pytest.raises(pw.UnsupportedParameter, match="|".join(refusals)):
                pw.Model(case.model.SerializeToString())
                pytest.fail(f"{case.name} is excluded, but was not refused")
        elif not re.search(WRONG, case.name):
            # Everything at run time, then the usual form with constant weights, then all folded.
            for constants in (None, 1, 0) if len(case.model.graph.node) == 1 else (None,):
                try:
                    _assert_close(case, _run(case, constants), _data(case)[1])
                except pw.Error as error:
                    pytest.fail(f"{case.name}: {error}")


@pytest.mark.breadth
def test_the_manual_gives_the_counts(cases):
    refused, wrong = sum(map(bool, map(_refusals, cases))), len(_named(cases, WRONG))
    passed, page = len(cases) - refused - wrong, (ROOT / "docs/models.md").read_text()
    assert passed >= 1700
    assert f"Of ONNX's {len(cases):,} node conformance cases, {passed:,} pass" in page
    assert f"{refused} are refused at load, and {wrong} are" in page


@pytest.mark.breadth
def test_random_cases_expect_one_draw(cases):
    for case in _named(cases, RANDOM):
        (got,), ((chances,), (want,)) = _run(case), ([*_data(case)[0].values()], _data(case)[1])
        assert ((chances > 0) & (chances < 1)).all()
        assert (got.dtype, got.shape) == (want.dtype, want.shape) and np.isin(got, (0, 1)).all()


@pytest.mark.breadth
def test_expansions_of_log_softmax_cannot_give_what_is_expected(cases):
    for case in _named(cases, IMPRECISE_EXPANSION):
        feeds, (want,) = _data(case)
        (own,) = ReferenceEvaluator(case.model).run(None, feeds)
        assert not np.allclose(own, want, case.rtol, case.atol)
        np.testing.assert_allclose(_run(case)[0], own, case.rtol, 1e-4)


@pytest.mark.breadth
def test_one_case_counts_what_overhangs_as_padding(cases):
    """It has no pad pixels for count_include_pad to count. ONNX Runtime and PyTorch agree."""
    (case,) = _named(cases, OVERHANG_COUNTED)
    (twin,) = _named(cases, OVERHANG_COUNTED.replace("pad_is_1", "pad_is_0"))
    feeds, (want,) = _data(case)
    assert not {"pads", "auto_pad"} & {each.name for each in case.model.graph.node[0].attribute}
    (unpadded,) = ReferenceEvaluator(twin.model).run(None, feeds)
    assert not np.allclose(unpadded, want, case.rtol, case.atol)
    for expected in (unpadded, *reference(case.model.SerializeToString(), feeds).values()):
        np.testing.assert_allclose(_run(case)[0], expected, atol=1e-6)
