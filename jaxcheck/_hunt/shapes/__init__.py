"""Hunting among the shapes of the arguments."""
