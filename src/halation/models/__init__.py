"""Diffusion models, and what they share."""
