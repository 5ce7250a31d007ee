"""An ONNX file as a store holds it."""

from collections.abc import Collection

import numpy as np

from packwell.formats.model_files import ModelFiles
from packwell.formats.onnx import parts
from packwell.formats.onnx.reader import import_onnx
from packwell.graph.serialization import SerializedGraph


class OnnxFile(ModelFiles):
    """One ONNX file, with any external data inlined."""

    format = "onnx"
    split = staticmethod(parts.split)
    tensor_names = staticmethod(parts.tensor_names)

    def import_graph(self, limited: bool, overridden: Collection[str] = ()) -> SerializedGraph:
        return import_onnx(self.content(), limited=limited, overridden=overridden)

    def named_files(self) -> dict[str, np.ndarray]:
        return {"model.onnx": np.frombuffer(self.content(), np.uint8)}
