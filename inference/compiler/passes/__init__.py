"""Transformations and analyses of expressions."""
