"""The types of floats that a safetensors file can hold, by the names in its header."""

import ml_dtypes
import numpy as np

FLOAT_TYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
