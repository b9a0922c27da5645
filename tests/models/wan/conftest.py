import pytest
from wan_pipelines import write_wan_pipeline


@pytest.fixture(scope="session")
def wan21(tmp_path_factory):
    return write_wan_pipeline(tmp_path_factory.mktemp("wan21"), "2.1")


@pytest.fixture(scope="session")
def wan22(tmp_path_factory):
    return write_wan_pipeline(tmp_path_factory.mktemp("wan22"), "2.2")


@pytest.fixture
def encoder_loads(monkeypatch):
    """A weak reference to each UMT5 that is built from here on."""
    import weakref

    from transformers import UMT5EncoderModel

    loads, post_init = [], UMT5EncoderModel.post_init
    monkeypatch.setattr(UMT5EncoderModel, "post_init", lambda self: (loads.append(weakref.ref(self)), post_init(self)))
    return loads
