"""Choosing the points of a hunt, and shrinking one that fails."""
