"""Reads a model's inputs from the files and options of the command line."""
