"""Diagnostics and resampling, as functions of arrays."""
