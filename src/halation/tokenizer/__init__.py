"""The Wan 2.1 and 2.2 causal video tokenizers."""

from halation.tokenizer.parallel import encode_parallel
from halation.tokenizer.tokenizer import WanTokenizer
from halation.tokenizer.weights import load_tokenizer

__all__ = ["WanTokenizer", "encode_parallel", "load_tokenizer"]
