"""Translates expressions into the syntax tree of a function."""
