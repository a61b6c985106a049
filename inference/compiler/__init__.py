"""Compiles expressions to machine code. This package does not depend on densities or plans."""
