"""Wan with block-causal attention. Its weights are an ordinary Wan's."""
