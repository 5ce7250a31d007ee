"""Whole ONNX models, in four stages: import, simplify, plan and run."""

from packwell.graph.inspection import FileReport, Inspection, inline_external_data, inspect
from packwell.graph.model import Model
from packwell.graph.serialization import Blueprint

__all__ = ["Blueprint", "FileReport", "Inspection", "Model", "inline_external_data", "inspect"]
