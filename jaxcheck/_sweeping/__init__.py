"""Checking many points at once, and choosing the points."""
