"""Kernels whose inside cannot be widened, or whose steps may run at the same time."""
