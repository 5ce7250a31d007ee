"""Stage 1: an ONNX file becomes a graph. Only this package imports `onnx`."""

from packwell.graph.importing.files import ModelFile, inlined
from packwell.graph.importing.importer import Importer

__all__ = ["Importer", "ModelFile", "inlined"]
