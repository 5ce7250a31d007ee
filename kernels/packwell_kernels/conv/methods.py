"""The entry to `conv`: it chooses a method from the filter and the target alone."""

from packwell_kernels.conv.dense import Dense
from packwell_kernels.conv.depthwise import Depthwise
from packwell_kernels.conv.filters import Filter, Method
from packwell_kernels.conv.narrow import FewOutputs, SmallGroups
from packwell_kernels.targets import Target


def choose_method(filter_: Filter, target: Target) -> Method:
    # Vectors run across the groups or across a group's outputs, whichever fills them better.
    if filter_.group_in == 1 and filter_.group_out < min(filter_.groups, target.lanes):
        return Depthwise(filter_, target)
    size, taps = filter_.group_in, filter_.windows[0].size * filter_.windows[1].size
    if not filter_.transposed and taps > 1:
        # A dot product ends in a sum across lanes, which a short one does not repay.
        is_few = 4 * filter_.channels <= FewOutputs.lanes(filter_, target) and size * taps >= 64
        if filter_.groups == 1 and is_few:
            return FewOutputs(filter_, target)
        is_small = size == filter_.group_out < target.lanes and not target.lanes % size
        if is_small and not filter_.channels % target.lanes:
            return SmallGroups(filter_, target)
    return Dense(filter_, target)
