"""Saying why a check failed: which rule or operation, on which line."""
