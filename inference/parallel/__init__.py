"""Spreads work over threads, or over the user's executor."""
