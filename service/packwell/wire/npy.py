"""Reads and writes NumPy's .npy format as the body of a request or an answer."""

import io
import warnings

import numpy as np
from numpy.lib import format as npy_format

from packwell.errors import InvalidParameter
from packwell.wire.datatypes import BFLOAT16, DTYPES
from packwell.wire.documents import Reserve, brief, uncounted
from packwell.wire.tensors import MAX_RANK, Chunk, Layout, from_bytes, to_bytes

MEDIA_TYPE = "application/x-npy"
MAGIC = b"\x93NUMPY"

# The header is a Python literal. That of a plain array of MAX_RANK axes is far shorter than this.
_MAX_HEADER = 1024

# Hostile headers make Python's parser warn about their escapes, which would spoil the log.
warnings.filterwarnings("ignore", module="<unknown>")


def decode(body: memoryview, max_bytes: int, reserve: Reserve = uncounted) -> np.ndarray:
    """Return the file's array in this machine's byte order, as a view of `body` if possible."""
    layout, fortran_order, start = _read_header(body)
    if layout.dtype.kind not in "biuf" or layout.dtype.newbyteorder("<") not in DTYPES.values():
        raise InvalidParameter(
            f"the .npy file holds {layout.dtype}; it must hold booleans, integers or floats"
        )
    if len(layout.shape) > MAX_RANK or any(type(n) is not int or n < 0 for n in layout.shape):
        raise InvalidParameter(
            f"the .npy file's shape is {brief(layout.shape)}; it must be at most {MAX_RANK} sizes"
        )
    if len(body) - start != layout.within(max_bytes, "the .npy file").nbytes:
        raise InvalidParameter(
            f"the .npy file has {len(body) - start} bytes of data; shape {list(layout.shape)} of "
            f"{layout.dtype} takes {layout.nbytes}"
        )
    if fortran_order:
        array = from_bytes(body[start:], layout._replace(shape=layout.shape[::-1]), reserve).T
    else:
        array = from_bytes(body[start:], layout, reserve)
    if not layout.dtype.isnative:
        reserve(layout.nbytes)
    return array.astype(layout.dtype.newbyteorder("="), copy=False)


def encode(array: np.ndarray) -> list[Chunk]:
    """Return a .npy file as its header and its data, which is copied only if it must be."""
    if array.dtype == BFLOAT16:  # The format has no such type.
        array = array.astype(np.float32)
    header = io.BytesIO()
    descr = array.dtype.newbyteorder("<").str
    npy_format.write_array_header_1_0(
        header, {"descr": descr, "fortran_order": False, "shape": array.shape}
    )
    return [header.getvalue(), to_bytes(array)]


def _read_header(body: memoryview) -> tuple[Layout, bool, int]:
    """Return the array's layout, whether it is in Fortran order, and where its data starts."""
    stream = io.BytesIO(body[:_MAX_HEADER])
    try:
        major, _ = npy_format.read_magic(stream)
        read = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
        shape, fortran_order, dtype = read(stream)
    except Exception as error:  # Python's parser and tokenizer raise errors of many kinds.
        raise InvalidParameter(f"the body is not a .npy file: {str(error)[:200]}") from None
    return Layout(shape, dtype), fortran_order, stream.tell()
