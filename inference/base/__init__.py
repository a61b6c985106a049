"""Records that every later stage of inference uses."""
