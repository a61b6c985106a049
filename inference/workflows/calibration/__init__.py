"""Simulation-based calibration: tests whether `infer` recovers the prior from prior predictive data."""
