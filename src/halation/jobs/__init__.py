"""Whole tasks. Configs become objects here, and nowhere else."""
