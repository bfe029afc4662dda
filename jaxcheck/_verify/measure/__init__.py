"""Measuring a function as it is given, and deciding what the measurements show."""
