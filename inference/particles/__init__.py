"""Particle methods. The algorithms here run on either the `compiled` or the `interpreted` engine."""
