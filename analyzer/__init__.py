"""Reads a model from its source into a site graph."""
