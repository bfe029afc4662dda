"""Checking, during training, the gradient that an optimiser receives."""

from jaxcheck._watch.transformation import watch

__all__ = ["watch"]
