"""Collects what a model needs and packwell lacks, and words it: each operator once, with advice."""

from collections import defaultdict

_RE_EXPORT = "Export the model without it, or compute that part outside the model"
_TYPE_ADVICE = "Convert those tensors to float32, float16 or an integer type of 8 bits or more"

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
    def __init__(self) -> None:
        self._labels: dict[str, dict[str, None]] = defaultdict(dict)
        self._reasons: dict[str, dict[str, None]] = defaultdict(dict)

    def __bool__(self) -> bool:
        return bool(self._labels)

    def add(self, subject: str, label: str, reason: str) -> None:
        """`subject` is an operator or a kind of tensor, and `label` names one of them."""
        self._labels[subject][label] = self._reasons[subject][reason] = None

    def lines(self) -> list[str]:
        return list(map(self._line, self._labels))

    def _line(self, subject: str) -> str:
        (example, *others), reasons = self._labels[subject], list(self._reasons[subject])
        said = "; ".join(reasons[:3]) + f"; and {len(reasons) - 3} more" * (len(reasons) > 3)
        advice = next((line for text, line in _ADVICE if text in f"{subject} {said}"), _RE_EXPORT)
        count = f" and {len(others):,} more like it ({len(others) + 1:,} in all)" * bool(others)
        return f"{example}{count}: {said}. {advice}."
