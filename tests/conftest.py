import functools
import gc
import json
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import yaml
from builders import write_captioned_clips, write_class_folders
from hypothesis import settings
from media.samples import ramp, write_video
from oracles import diffusers_vae
from robots import POLICY, write_arm

import halation

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of golden values and real data that sits beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{folder} is absent")
    return folder


def pytest_configure(config):
    # Only `-m gpu` sees a GPU: the other tests, and the processes that they start, assert what holds on a CPU.
    if config.getoption("markexpr") != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


def pytest_runtest_setup():
    """Every run collects garbage, and would otherwise walk all the libraries' objects again."""
    gc.collect()
    gc.freeze()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.fixture(scope="session")
def tokenizer_path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    diffusers_vae("2.1", width=4, num_res_blocks=1).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    return write_class_folders(tmp_path_factory.mktemp("pictures"))


@pytest.fixture(scope="session")
def config_path(tmp_path_factory, tokenizer_path, pictures):
    config = {
        "job": {"path_local": "???"},
        "data": {"path": str(pictures), "size": "32x32", "global_batch_size": 8},
        "tokenizer": {"path": str(tokenizer_path), "dtype": "float32"},
        "model": {"hidden_size": 32, "depth": 2, "num_heads": 2, "patch_size": 2},
        "optimizer": {"lr": 3e-3, "warmup_steps": 2},
        "trainer": {"max_iter": 12, "save_iter": 3, "logging_iter": 1, "validation_iter": 3, "precision": "float32"},
    }
    path = tmp_path_factory.mktemp("config") / "config.yaml"
    path.write_text(yaml.safe_dump(config))
    return path


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    return write_captioned_clips(tmp_path_factory.mktemp("clips"))


@pytest.fixture(scope="session")
def mot_config_path(config_path, clips):
    """Pictures and clips of two buckets and three lengths, some with sound."""
    config = yaml.safe_load(config_path.read_text())
    config["data"] = {"path": str(clips), "size": "32x16,24x24", "frames": 9, "global_batch_size": 4, "held_out": 1}
    config["model"] = {
        "kind": "mot",
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "intermediate_size": 32,
    }
    config["trainer"] |= {"max_iter": 4, "save_iter": 2, "validation_iter": 2}
    (path := config_path.with_name("mot.yaml")).write_text(yaml.safe_dump(config))
    return path


@pytest.fixture
def train_mot(mot_config_path, run):
    def train_mot(*overrides, callbacks=(), run=run):
        return halation.train(mot_config_path, [f"job.path_local={run}", *overrides], callbacks)

    return train_mot


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def train(config_path, run):
    def train(*overrides, callbacks=(), run=run):
        return halation.train(config_path, [f"job.path_local={run}", *overrides], callbacks)

    return train


@pytest.fixture(scope="session")
def finished_run(config_path, tmp_path_factory):
    """The config, run without interruption. Tests must not change it."""
    return halation.train(config_path, [f"job.path_local={tmp_path_factory.mktemp('finished')}"])


@pytest.fixture(scope="session", params=["2.1", "2.2"])
def wide(request, tmp_path_factory):
    """A VAE, and its folder, wide enough for Winograd strategies in every encoder stage."""
    vae = diffusers_vae(request.param, width=64, dim_mult=[1, 1, 2, 2], num_res_blocks=1)
    folder = tmp_path_factory.mktemp("wide")
    vae.save_pretrained(folder)
    return vae, folder


@pytest.fixture(scope="session")
def robot(tmp_path_factory):
    """Two episodes of 12 frames in one file. Frame k of the file has grey level 10 k, and the action (1000 + k, 7)."""
    root = tmp_path_factory.mktemp("robot")
    (root / "meta/episodes").mkdir(parents=True)
    write_video(root / "top.mp4", ramp(24), rate=10)
    info = {"codebase_version": "v3.0", "fps": 10, "features": {"top": {"dtype": "video"}}}
    (root / "meta/info.json").write_text(
        json.dumps(info | {"data_path": "rows.parquet", "video_path": "{video_key}.mp4"})
    )
    episodes = [
        {"episode_index": n, "length": 12, "tasks": ["Push"], "videos/top/from_timestamp": 1.2 * n} for n in (0, 1)
    ]
    rows = [{"episode_index": k // 12, "frame_index": k % 12, "action": [1000.0 + k, 7.0]} for k in range(24)]
    pq.write_table(pa.Table.from_pylist(episodes), root / "meta/episodes/file-000.parquet")
    pq.write_table(pa.Table.from_pylist(rows), root / "rows.parquet")
    return root


@pytest.fixture(scope="session")
def arm(tmp_path_factory):
    return write_arm(tmp_path_factory.mktemp("arm"))


@pytest.fixture(scope="session")
def train_arm(mot_config_path, arm, tmp_path_factory):
    """A policy of actions alone with both cameras and the state, in a new folder unless one is given."""

    def train_arm(*overrides, callbacks=(), run=None):
        places = [f"job.path_local={run or tmp_path_factory.mktemp('policy')}", f"data.path={arm}"]
        return halation.train(mot_config_path, [*places, *POLICY, *overrides], callbacks)

    return train_arm


@pytest.fixture(scope="session")
def policy_run(train_arm):
    """Tests must not change it."""
    return train_arm()


@pytest.fixture(scope="session")
def wan_variant(tmp_path_factory):
    """Returns the folder of a tiny pipeline for a variant's name. Tests share it, and must not change it."""
    from wan_pipelines import write_wan_variant

    return functools.cache(lambda name: write_wan_variant(tmp_path_factory.mktemp(name), name))
