"""The operators that have weights, and the parts that they share with models' layers."""
