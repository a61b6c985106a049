"""Workflows that call `infer` repeatedly."""
