"""Lowers each operation of the IR to kernel steps, or to NumPy when its inputs are constant."""
