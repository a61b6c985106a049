"""Sums finite latents out of a density by variable elimination, and draws them from their conditional afterwards."""
