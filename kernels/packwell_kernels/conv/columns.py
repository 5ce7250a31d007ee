"""Maps the columns of an indirect GEMM to output phases and channels.

In NHWC the outputs of neighbouring phases lie side by side. With the phases merged into the
columns, a deconvolution to 21, 3 or 1 channels fills vectors that would be mostly empty.
"""

import numpy as np

from packwell_kernels.conv.filters import Filter, Subconvolution
from packwell_kernels.datatypes import Array
from packwell_kernels.gemm.microkernel import Stores
from packwell_kernels.gemm.panels import Panels
from packwell_kernels.geometry import Image, PositionRange
from packwell_kernels.runtime.program import divide_up

# A ragged store takes as long as this many steps of multiplying one.
_SEGMENT_COST = 12


class Columns:
    def __init__(
        self, filter_: Filter, subconvolution: Subconvolution, lanes: int, steps: int
    ) -> None:
        y, x = subconvolution
        self._lanes, self._channels, self._phases_across = lanes, filter_.group_out, x.width
        self._count = count = y.width * x.width * filter_.group_out
        # Columns that are neighbours in a dense result, and the stores that cover them. The last
        # store steps back, so that all are of one size.
        stretch = filter_.group_out * (x.width if filter_.groups == 1 else 1)
        size = min(stretch, lanes)
        within = np.minimum(np.arange(0, stretch, size), stretch - size)
        starts = np.add.outer(np.arange(0, count, stretch), within).ravel()
        self.stores = Stores(size, min(lanes // size, len(starts)))
        vectors = divide_up(len(starts), self.stores.segments)
        # Packed tightly there are fewer vectors, whose stores are ragged.
        self._tight = (
            divide_up(count, lanes) * steps + len(starts) * _SEGMENT_COST < vectors * steps
        )
        if self._tight:
            starts, self.stores = np.arange(0, count, lanes), Stores(lanes)
        spare = -len(starts) % self.stores.segments
        self._starts = np.append(starts, [starts[-1]] * spare).astype(np.int64)

    def __len__(self) -> int:
        return len(self._starts) // self.stores.segments * self._lanes

    @property
    def order(self) -> Array:
        """Each column's index into [phase y, phase x, channel]. Spare lanes repeat the last."""
        size, segments = self.stores
        order = np.add.outer(self._starts, np.arange(size)).reshape(-1, size * segments)
        lanes = np.minimum(np.arange(self._lanes), size * segments - 1)
        return np.asarray(np.minimum(order[:, lanes].ravel(), self._count - 1))

    @property
    def channel(self) -> Array:
        return self.order % self._channels

    def _phases(self) -> tuple[Array, Array]:
        return np.divmod(self.order // self._channels, self._phases_across)

    def segments(self, panels: Panels, result: Image) -> tuple[Array, Array]:
        """The Segment records, and for each panel: its first, their count, and if all are whole."""
        phase_y, phase_x = self._phases()
        across = phase_x * int(result.pixel_stride) + self.channel
        size, segments = self.stores
        columns = np.arange(self._count if self._tight else len(self))
        used = columns[columns % self._lanes < size * segments]
        apart = (np.diff(across[used]) != 1) | (np.diff(phase_y[used]) != 0)
        bounds = np.flatnonzero(np.append(True, apart) | (used % self._lanes % size == 0))
        starts, lengths = used[bounds], np.diff(bounds, append=len(used))
        firsts = np.searchsorted(starts, panels.first_columns)
        counts = np.diff(firsts)
        columns = starts - np.repeat(panels.first_columns[:-1], counts)
        offsets = phase_y[starts] * result.row_pitch + across[starts]
        whole = np.minimum.reduceat(lengths, firsts[:-1]) == size
        records = np.stack([columns, lengths, offsets, across[starts]], axis=1)
        return records, np.stack([firsts[:-1], counts, whole], axis=1)

    def boxes(
        self, panels: Panels, ranges: tuple[PositionRange, PositionRange], result: Image
    ) -> Array:
        """For each panel, the positions at which some of its phases are in the result, and all."""
        some, every = [], []
        for phase, position_range, size in zip(self._phases(), ranges, result.size, strict=True):
            lowest = np.minimum.reduceat(phase, panels.first_columns[:-1])
            highest = np.maximum.reduceat(phase, panels.first_columns[:-1])
            some += [position_range.reaching(0, highest), position_range.reaching(size, lowest)]
            every += [position_range.reaching(0, lowest), position_range.reaching(size, highest)]
        return np.stack(some + every, axis=1)
