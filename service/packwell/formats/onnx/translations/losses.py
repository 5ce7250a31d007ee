"""Translates the classification losses, since ONNX's own expansions would sum f16 terms in f16."""

from typing import Any

from packwell.errors import InvalidParameter
from packwell.formats.onnx.translations.precision import widened
from packwell.formats.onnx.translator import Outputs, Translations, Translator
from packwell.graph.ir import INT64, Value

_REDUCTIONS = ("mean", "none", "sum")


def _loss(
    t: Translator,
    log_probabilities: Value,
    labels: Value,
    weights: Value | None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Value:
    """Return the negative log-likelihood, in the working type."""
    if reduction not in _REDUCTIONS:
        raise InvalidParameter(f"reduction is {reduction!r}, and must be one of {_REDUCTIONS}")
    labels = t.Cast(labels, to=INT64)
    ignored = None
    if ignore_index is not None:
        ignored = t.Equal(labels, ignore_index)
        labels = t.Where(ignored, 0, labels)
    chosen = t.GatherElements(log_probabilities, t.Unsqueeze(labels, [1]), axis=1)
    losses = t.Neg(widened(t, t.Squeeze(chosen, [1])))
    if weights:
        label_weights = widened(t, t.Gather(weights, labels))
        losses = t.Mul(losses, label_weights)
    else:
        label_weights = t.Expand(Value.of(1, losses.dtype), t.Shape(labels))
    if ignored:
        losses, label_weights = t.Where(ignored, 0.0, losses), t.Where(ignored, 0.0, label_weights)
    if reduction == "none":
        return losses
    total = t.ReduceSum(losses, keepdims=0)
    return total if reduction == "sum" else t.Div(total, t.ReduceSum(label_weights, keepdims=0))


def _negative_log_likelihood(
    t: Translator, x: Value, labels: Value, weights: Value | None = None, **attributes: Any
) -> Outputs:
    return t.CastLike(_loss(t, x, labels, weights, **attributes), x)


def _cross_entropy(
    t: Translator, x: Value, labels: Value, weights: Value | None = None, **attributes: Any
) -> Outputs:
    log_probabilities = t.LogSoftmax(widened(t, x), axis=1)
    loss = _loss(t, log_probabilities, labels, weights, **attributes)
    return [t.CastLike(loss, x), t.CastLike(log_probabilities, x)]


TRANSLATIONS: Translations = {
    "NegativeLogLikelihoodLoss": _negative_log_likelihood,
    "SoftmaxCrossEntropyLoss": _cross_entropy,
}
