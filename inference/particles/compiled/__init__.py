"""Particles with explicit state, so that the cost of a step does not depend on the number of previous steps."""
