"""Lists the operators by the name of their type, and creates one as the store describes it."""

import reprlib
from collections.abc import Callable, Mapping

from packwell.cache import EntrySource
from packwell.errors import InvalidParameter
from packwell.operators.base import Operator
from packwell.operators.filters.convolution import Convolution2D
from packwell.operators.filters.deconvolution import Deconvolution2D
from packwell.operators.filters.fully_connected import FullyConnected
from packwell.operators.filters.packed_filter import filter_sources
from packwell.operators.parameters import Parameters, error_context, one_of, read_dtype
from packwell.operators.pooling import ArgmaxPooling2D, AveragePooling2D, MaxPooling2D
from packwell.operators.resize import ResizeBilinear2D
from packwell.operators.source import Source
from packwell.operators.unpooling import Unpooling2D
from packwell_kernels.datatypes import Array

OPERATORS: dict[str, type[Operator]] = {
    operator.type: operator
    for operator in (
        Deconvolution2D,
        Convolution2D,
        FullyConnected,
        MaxPooling2D,
        AveragePooling2D,
        ArgmaxPooling2D,
        Unpooling2D,
        ResizeBilinear2D,
    )
}

_TENSORS = "weights", "bias"
_RESERVED = *_TENSORS, "cache", "target", "self"  # arguments of a constructor, but no parameters


def sources_of(
    type_: str, tensors: Mapping[str, Array | Source], parameters: Mapping[str, object]
) -> dict[str, Source]:
    """Check an operator's tensors, and return them as they are hashed, packed and stored."""
    operator = OPERATORS[one_of(OPERATORS)("type", type_)]
    with error_context(operator.__name__):
        for name in tensors:
            if not (operator.weighted and name in _TENSORS):
                known = " and ".join(_TENSORS) if operator.weighted else "none"
                raise InvalidParameter(f"tensor {reprlib.repr(name)} is unknown: it takes {known}")
        if not operator.weighted:
            return {}
        return filter_sources(read_dtype(Parameters(parameters)), tensors)


def create(
    type_: str,
    tensors: Mapping[str, Array | Source],
    parameters: Mapping[str, object],
    *,
    cache: EntrySource | None = None,
    target: str | None = None,
) -> Operator:
    """Create an operator by its type. For a `target` that this CPU lacks, it can only pack."""
    sources = sources_of(type_, tensors, parameters)
    construct: Callable[..., Operator] = OPERATORS[type_]
    for name in _RESERVED:
        if name in parameters:
            raise InvalidParameter(f"{construct.__name__}: parameter {name!r} is unknown here")
    return construct(**sources, **parameters, cache=cache, target=target)
