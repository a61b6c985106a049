"""One module for each algorithm. A sampler sees a density and arrays, or traces, and never syntax."""
