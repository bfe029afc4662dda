"""Hunting among the transformations of a function."""
