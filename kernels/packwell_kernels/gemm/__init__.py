"""The matrix product that `conv` is built on: its micro-kernel, packed panels and epilogues."""
