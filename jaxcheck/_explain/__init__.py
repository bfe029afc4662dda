"""Sentences and culprits. Nothing here changes a verdict."""
