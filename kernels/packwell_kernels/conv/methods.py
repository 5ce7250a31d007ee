"""The entry to `conv`: it chooses a method from the filter and the target alone."""

from packwell_kernels.conv.dense import Dense
from packwell_kernels.conv.depthwise import Depthwise
from packwell_kernels.conv.filters import Filter, Method
from packwell_kernels.targets import Target


def choose_method(filter_: Filter, target: Target) -> Method:
    # Vectors run across the groups or across a group's outputs, whichever fills them better.
    if filter_.group_in == 1 and filter_.group_out < min(filter_.groups, target.lanes):
        return Depthwise(filter_, target)
    return Dense(filter_, target)
