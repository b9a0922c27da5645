"""The Wan 2.1 and 2.2 causal video tokenizers."""

from halation.tokenizer.tokenizer import WanTokenizer
from halation.tokenizer.weights import load_tokenizer

__all__ = ["WanTokenizer", "load_tokenizer"]
