"""The video demo: a small causal Wan learns to move handwritten digits, and streams a clip."""
