"""Prices what a run spends beside its arithmetic, in the multiply-adds that would take as long.

Outside a loop this grows only with the model's size. A loop repeats it, so its turns are charged.
"""

_MICROSECOND = 50_000

BYTE = 1  # A region writes a byte, which may take no arithmetic.
STEP = _MICROSECOND // 50  # The scheduler starts a step.
TENSOR = _MICROSECOND // 2  # Python passes a tensor into or out of a stage.
CALL = 10 * _MICROSECOND  # Python runs a stage, or a NumPy function within a region.
RESHAPE = 30 * _MICROSECOND  # A plan is sized for another shape.
RESHAPED_WORD = _MICROSECOND // 200  # A word of that plan's program or tables is filled.
PACKING = 1000 * _MICROSECOND  # A convolution packs and plans weights that the run computed.

FREE_IN_A_TURN = 60 * _MICROSECOND
"""This much of each turn is not charged, because the limit on the number of turns covers it."""
