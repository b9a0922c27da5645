from functools import partial

import pytest
from models.mot.cases import build_model

from halation import load_tokenizer


@pytest.fixture(scope="session")
def tokenizer(tokenizer_path):
    return load_tokenizer(tokenizer_path)


@pytest.fixture
def build(tokenizer):
    return partial(build_model, tokenizer)
