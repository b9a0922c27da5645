import pytest
import yaml
from builders import drifting
from media.samples import write_video

import halation

CAPTIONS = ["A cat", "A cat [0.3s] A dog", "[0s] A hen [cut 0.3 s] An owl [1.1s] A bee", "A fox", "A ram"]


@pytest.fixture(scope="session")
def causal_config(tmp_path_factory, wan_variant):
    """Clips of three blocks, of which some have several shots and one has two windows."""
    folder = tmp_path_factory.mktemp("causal")
    (clips := folder / "clips").mkdir()
    for number, caption in enumerate(CAPTIONS):
        write_video(clips / f"{number}.mp4", drifting(42 if number == 2 else 21, 48, 16, seed=number))
        (clips / f"{number}.txt").write_text(caption)
    (folder / "prompts.txt").write_text("\n".join(CAPTIONS))
    causal = {"frames_per_block": 2, "window_frames": 5, "sink_frames": 1, "shot_sink": True, "shot_offset": 2}
    config = {
        "job": {"path_local": "???"},
        "data": {"path": str(clips), "size": "48x16", "frames": 21, "global_batch_size": 2, "held_out": 1},
        "tokenizer": {"dtype": "float32"},
        "model": {"pretrained": str(wan_variant("wan21-t2v-14b")), "causal": causal},
        "objective": {"kind": "teacher_forcing"},
        "optimizer": {"lr": 1e-3},
        "trainer": {"max_iter": 4, "save_iter": 2, "logging_iter": 1, "validation_iter": 2, "precision": "float32"},
    }
    (path := folder / "config.yaml").write_text(yaml.safe_dump(config))
    return path


@pytest.fixture
def train_causal(causal_config, run):
    return lambda *keys, run=run, callbacks=(): halation.train(
        causal_config, [f"job.path_local={run}", *keys], callbacks
    )


@pytest.fixture(scope="session")
def distilling(causal_config):
    prompts = f"data.path={causal_config.with_name('prompts.txt')}"
    return ["objective.kind=dmd", "objective.student_every=2", "objective.negative_prompt=Blur", prompts]


@pytest.fixture(scope="session")
def forced_run(causal_config, tmp_path_factory):
    return halation.train(causal_config, [f"job.path_local={tmp_path_factory.mktemp('forced')}"])
