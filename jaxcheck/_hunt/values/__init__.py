"""Hunting among the values of the checked floats."""
