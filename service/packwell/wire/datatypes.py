"""The element types of the Open Inference Protocol."""

import numpy as np

from packwell.errors import InvalidParameter, UnsupportedParameter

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
# Only ever an output, of the classification extension: an object array of str.
TEXT = "BYTES"

_DATATYPES = {dtype: name for name, dtype in DTYPES.items()} | {np.dtype(object): TEXT}


def dtype_of(datatype: str, place: str) -> np.dtype:
    if datatype in DTYPES:
        return DTYPES[datatype]
    kind = UnsupportedParameter if datatype in (TEXT, "BF16") else InvalidParameter
    raise kind(f"{place}: datatype is {datatype[:40]!r}; it must be one of {', '.join(DTYPES)}")


def datatype_of(dtype: np.dtype) -> str:
    name = _DATATYPES.get(dtype) or _DATATYPES.get(dtype.newbyteorder("<"))
    if name is None:
        raise InvalidParameter(
            f"an array of {dtype} cannot be sent; it must hold booleans, integers or floats"
        )
    return name
