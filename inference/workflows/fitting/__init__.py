"""Empirical Bayes: maximizes a program's evidence over its parameters."""
