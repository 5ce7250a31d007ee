"""Whole ONNX models, on top of the operators.

`onnx` imports a file into the `ir`, and `passes` simplify it. For each input shape, `lowering`
turns it into kernel steps, and `plan` lays out their memory and runs them.
"""

from packwell.graph.inspection import FileReport, Inspection, inline_external_data, inspect
from packwell.graph.model import Model
from packwell.graph.serialization import Blueprint

__all__ = ["Blueprint", "FileReport", "Inspection", "Model", "inline_external_data", "inspect"]
