"""Maps the datatypes of the Open Inference Protocol to NumPy's dtypes, and back."""

import ml_dtypes
import numpy as np

from packwell.errors import InvalidParameter

DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype("?"),
    "UINT8": np.dtype("u1"),
    "UINT16": np.dtype("<u2"),
    "UINT32": np.dtype("<u4"),
    "UINT64": np.dtype("<u8"),
    "INT8": np.dtype("i1"),
    "INT16": np.dtype("<i2"),
    "INT32": np.dtype("<i4"),
    "INT64": np.dtype("<i8"),
    "FP16": np.dtype("<f2"),
    "FP32": np.dtype("<f4"),
    "FP64": np.dtype("<f8"),
}
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
# NumPy lacks the first. Texts, pictures' files and the top classes are arrays of objects.
ALL_DTYPES = DTYPES | {"BF16": BFLOAT16, "BYTES": np.dtype(object)}
_DATATYPES = {dtype: name for name, dtype in ALL_DTYPES.items()}


def dtype_of(datatype: str, place: str) -> np.dtype:
    """Return the dtype for an input's datatype. `place` names the tensor in a refusal."""
    if datatype in ALL_DTYPES:
        return ALL_DTYPES[datatype]
    known = ", ".join(ALL_DTYPES)
    raise InvalidParameter(f"{place}: datatype is {datatype[:40]!r}; it must be one of {known}")


def datatype_of(dtype: np.dtype) -> str:
    """Return the protocol's name for a dtype of either byte order."""
    name = _DATATYPES.get(dtype) or _DATATYPES.get(dtype.newbyteorder("<"))
    if name is None:
        raise InvalidParameter(
            f"an array of {dtype} cannot be sent; it must hold booleans, integers or floats"
        )
    return name


def holds_floats(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16
