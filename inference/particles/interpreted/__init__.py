"""Particles that execute the model as Python code."""
