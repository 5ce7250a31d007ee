"""Whole ONNX models, on top of the operators.

`onnx` imports a file into the `ir`, and `passes` simplify it. For each input shape, `lowering`
turns it into kernel steps, and `plan` lays out their memory and runs them.
"""

from packwell.graph.serialization import Blueprint
from packwell.models.inspection import FileReport, Inspection, inline_external_data, inspect
from packwell.models.model import Model

__all__ = ["Blueprint", "FileReport", "Inspection", "Model", "inline_external_data", "inspect"]
