"""Rewrites of the log joint density.

Each eliminates latents and gives their conditional sampler, or records why it cannot.
"""
