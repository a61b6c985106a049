"""Integrates out the Normal latents whose means, and whose children's means, are jointly affine in them."""
