"""Chooses how to apply a filter, from the filter and the target alone."""

from packwell_kernels.channelwise.depthwise import Depthwise
from packwell_kernels.filters import Filter, Method
from packwell_kernels.gemm import winograd
from packwell_kernels.gemm.indirect import IndirectGemm
from packwell_kernels.targets import Target


def choose_method(filter_: Filter, target: Target) -> Method:
    # Vectors run across the groups or across a group's outputs, whichever fills them better.
    if filter_.group_in == 1 and filter_.group_out < min(filter_.groups, target.lanes):
        return Depthwise(filter_, target)
    if scheme := winograd.scheme_for(filter_):
        return winograd.Winograd(filter_, target, scheme)
    return IndirectGemm(filter_, target)
