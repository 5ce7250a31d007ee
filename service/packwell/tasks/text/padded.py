"""Gives a graph on ragged tokens the padded tensors that its ONNX export takes."""

from collections.abc import Mapping

import numpy as np

from packwell.errors import InvalidParameter, TooLarge
from packwell.formats.huggingface.items import Item
from packwell.formats.huggingface.task import Task
from packwell.graph.ir import FLOAT32, INT64
from packwell.operators import TensorSpec

Arrays = Mapping[str, np.ndarray]


class PaddedTokens:
    """Describes the padded tensors, and takes their padding out."""

    def __init__(self, task: Task) -> None:
        assert task.text
        self._task, self._max_tokens = task, task.text.max_tokens
        names = ["input_ids", "attention_mask"]
        if task.text.has_token_types:
            names.append("token_type_ids")
        self.inputs = tuple(TensorSpec(name, INT64, (-1, -1)) for name in names)
        rows = (-1, -1) if task.is_tagger else (-1,)
        self.outputs = (TensorSpec(task.output, FLOAT32, (*rows, len(task.labels) or -1)),)

    def items(self, inputs: Arrays) -> list[Item]:
        """Return each row's tokens that the mask keeps."""
        lengths = self._checked_mask(inputs).sum(1).tolist()
        ids, types = inputs["input_ids"], inputs.get("token_type_ids")
        return [
            self._task.text_item(ids[row, :length], None if types is None else types[row, :length])
            for row, length in enumerate(lengths)
        ]

    def _checked_mask(self, inputs: Arrays) -> np.ndarray:
        names = [spec.name for spec in self.inputs]
        if inputs.keys() != set(names):
            raise InvalidParameter(f"the inputs are {list(inputs)}, and the model takes {names}")
        mask = inputs["attention_mask"]
        is_alike = all(x.shape == mask.shape and x.dtype == INT64 for x in inputs.values())
        if not is_alike or mask.ndim != 2 or not mask.size:
            raise InvalidParameter(f"{names} must be int64, with one shape [texts, tokens]")
        if any(x.min() < 0 for x in inputs.values()):
            raise InvalidParameter(f"{names} may hold no negative number")
        if mask.shape[1] > self._max_tokens:
            raise TooLarge(
                f"the inputs have {mask.shape[1]} tokens a row, and the model takes "
                f"{self._max_tokens}"
            )
        kept = np.arange(mask.shape[1]) < np.count_nonzero(mask, axis=1)[:, None]
        if not kept[:, 0].all() or not np.array_equal(kept, mask):
            raise InvalidParameter(
                "each row of attention_mask must start with a 1, and have zeros only at its end: "
                "pad on the right"
            )
        return np.asarray(kept)
