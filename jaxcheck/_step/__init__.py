"""Checking a train step as it is, and guarding one against NaN."""
