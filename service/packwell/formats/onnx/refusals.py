"""Collects what a model needs and packwell does not support, and words it with advice."""

from collections import defaultdict

_RE_EXPORT = "Export the model without it, or compute that part outside the model"
_TYPE_ADVICE = (
    "Convert those tensors to float32, float16, bfloat16 or an integer type of 8 bits or more"
)

_MOST_REASONS = 3  # in one line

# The first row whose text is in the operator's name or in the reason applies.
_ADVICE = (
    ("element type STRING", "Turn text into numbers before the model, as a tokenizer does"),
    ("element type", _TYPE_ADVICE),
    ("training", "Export the model for inference, as after PyTorch's model.eval()"),
    ("opset", "Convert the model to a supported opset, with onnx.version_converter"),
    (
        "com.microsoft",
        "Use the file from before ONNX Runtime's tools, or optimize at a lower level",
    ),
    ("ai.onnx.ml", "packwell runs neural networks: keep classical models in another runtime"),
    ("only tensors", "Give each tensor an input or an output of its own"),
    ("sparse", "Store the tensor dense"),
)


class Refusals:
    """Groups the reasons for refusing a model, so that a message names each operator once."""

    def __init__(self) -> None:
        # By subject. The inner dicts are sets that keep their order.
        self._labels: dict[str, dict[str, None]] = defaultdict(dict)
        self._reasons: dict[str, dict[str, None]] = defaultdict(dict)

    def __bool__(self) -> bool:
        return bool(self._labels)

    def add(self, subject: str, label: str, reason: str) -> None:
        """Record a reason. `subject` is an operator or a kind of tensor, and `label` names one."""
        self._labels[subject][label] = None
        self._reasons[subject][reason] = None

    def lines(self) -> list[str]:
        """Return one line for each subject, with an example, a count, the reasons and advice."""
        return list(map(self._line, self._labels))

    def _line(self, subject: str) -> str:
        place, *others = self._labels[subject]
        if others:
            place += f" and {len(others):,} more like it ({len(others) + 1:,} in all)"
        reasons = list(self._reasons[subject])
        cause = "; ".join(reasons[:_MOST_REASONS])
        if len(reasons) > _MOST_REASONS:
            cause += f"; and {len(reasons) - _MOST_REASONS} more"
        advice = next((line for text, line in _ADVICE if text in f"{subject} {cause}"), _RE_EXPORT)
        return f"{place}: {cause}. {advice}."
