from functools import partial

import pytest
from models.mot.cases import build_model
from models.mot.pipelines import write_cosmos3_pipeline

from halation import load_tokenizer


@pytest.fixture(scope="session")
def tokenizer(tokenizer_path):
    return load_tokenizer(tokenizer_path)


@pytest.fixture
def build(tokenizer):
    return partial(build_model, tokenizer)


@pytest.fixture(scope="session")
def cosmos3(tmp_path_factory):
    return write_cosmos3_pipeline(tmp_path_factory.mktemp("cosmos3"))
