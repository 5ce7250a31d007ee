import os

# ONNX Runtime, which the tests compare against, reads this on import and otherwise reports usage.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
