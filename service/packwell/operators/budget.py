"""The limits on one run, for operators and models alike."""

from dataclasses import dataclass

from packwell.errors import TooLarge


@dataclass(frozen=True)
class Budget:
    """Limits on a run's memory and arithmetic. The defaults only keep counts from overflowing."""

    bytes: int = 1 << 46
    multiply_adds: int = 1 << 62

    def check(self, nbytes: int, multiply_adds: int = 0) -> None:
        if nbytes > self.bytes:
            raise TooLarge(
                f"a run needs {nbytes:,} bytes of outputs and scratch: the limit is {self.bytes:,}"
            )
        if multiply_adds > self.multiply_adds:
            raise TooLarge(
                f"a run needs {multiply_adds:,} multiply-adds: the limit is {self.multiply_adds:,}"
            )
