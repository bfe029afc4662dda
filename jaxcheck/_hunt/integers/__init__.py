"""Hunting among indices, counts, masks and missing data."""
