"""Estimating and deciding, as pure functions of NumPy arrays. Nothing here knows JAX."""
