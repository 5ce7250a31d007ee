"""Measures speed and memory beside other runtimes, as ratios taken in one run."""

import os

# ONNX Runtime reads this on import, and otherwise reports usage.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
