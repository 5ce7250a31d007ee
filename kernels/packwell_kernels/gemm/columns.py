"""The columns of a product: which phase and channel each computes, and where it is stored.

In NHWC the outputs of neighbouring phases lie side by side. With the phases merged into the
columns, a deconvolution to 21, 3 or 1 channels fills vectors that would be mostly empty.
"""

import numpy as np

from packwell_kernels.datatypes import Array
from packwell_kernels.filters import Filter, Piece, Sweep
from packwell_kernels.gemm.panels import Panels
from packwell_kernels.geometry import Image
from packwell_kernels.program import divide_up

# Storing a part of a vector takes as long as this many steps of multiplying one.
_SEGMENT_COST = 12


class Columns:
    def __init__(self, filter_: Filter, piece: Piece, lanes: int, steps: int) -> None:
        y, x = piece
        self._lanes, self._channels, self._phases_across = lanes, filter_.group_out, x.width
        self._count = count = y.width * x.width * filter_.group_out
        stretch = filter_.group_out * (x.width if filter_.groups == 1 else 1)
        stretches, vectors = count // stretch, divide_up(stretch, lanes)
        tight = divide_up(count, lanes) * steps + stretches * vectors * _SEGMENT_COST
        self._starts = np.arange(0, count, lanes)
        self._used = count
        if stretch >= lanes and stretches * vectors * steps <= tight:
            # Each stretch's last vector steps back, so every store is of a whole vector.
            within = np.minimum(np.arange(vectors) * lanes, stretch - lanes)
            self._starts = np.add.outer(np.arange(0, count, stretch), within).ravel()
            self._used = len(self)

    def __len__(self) -> int:
        return len(self._starts) * self._lanes

    @property
    def order(self) -> Array:
        """Each column's index into [phase y, phase x, channel]."""
        order = np.add.outer(self._starts, np.arange(self._lanes)).ravel()
        return np.asarray(np.minimum(order, self._count - 1))

    @property
    def channel(self) -> Array:
        return self.order % self._channels

    def _phases(self) -> tuple[Array, Array]:
        return np.divmod(self.order // self._channels, self._phases_across)

    def segments(self, panels: Panels, result: Image) -> tuple[Array, Array]:
        """The Segment records, and for each panel: its first, their count, and if all are whole."""
        phase_y, phase_x = (phase[: self._used] for phase in self._phases())
        across = phase_x * result.pixel_stride + self.channel[: self._used]
        begins = np.ones(self._used + 1, bool)
        begins[1:-1] = (across[1:] != across[:-1] + 1) | (phase_y[1:] != phase_y[:-1])
        begins[:: self._lanes] = True
        bounds = np.flatnonzero(begins)
        starts, lengths = bounds[:-1], np.diff(bounds)
        firsts = np.searchsorted(starts, panels.first_columns)
        counts = np.diff(firsts)
        columns = starts - np.repeat(panels.first_columns[:-1], counts)
        offsets = phase_y[starts] * result.row_pitch + across[starts]
        whole = np.minimum.reduceat(lengths, firsts[:-1]) == self._lanes
        records = np.stack([columns, lengths, offsets, across[starts]], axis=1)
        return records, np.stack([firsts[:-1], counts, whole], axis=1)

    def boxes(self, panels: Panels, sweeps: tuple[Sweep, Sweep], result: Image) -> Array:
        """For each panel, the Box in which some of its phases are wanted, and that for all."""
        some, every = [], []
        for phase, sweep, size in zip(self._phases(), sweeps, result.size, strict=True):
            lowest = np.minimum.reduceat(phase, panels.first_columns[:-1])
            highest = np.maximum.reduceat(phase, panels.first_columns[:-1])
            some += [sweep.reaching(0, highest), sweep.reaching(size, lowest)]
            every += [sweep.reaching(0, lowest), sweep.reaching(size, highest)]
        return np.stack(some + every, axis=1)
