"""Models that make a video block by block, each block from the ones before it."""
