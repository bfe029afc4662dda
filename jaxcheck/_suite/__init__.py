"""Checking the custom rules that a test suite reaches, on the inputs that it gives them."""
