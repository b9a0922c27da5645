from functools import cache

import pytest
import torch
from robots import STATE
from second_device.child import child_on
from second_device.device import NAME
from wan_pipelines import write_wan_pipeline

_MOT = {"kind": "mot", "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
_MOT |= {"head_dim": 16, "intermediate_size": 32}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "mlp_only_layers": [0]}


@pytest.fixture(scope="session")
def second():
    """Calls a function in a process where Halation's device is the second one."""
    with child_on(NAME) as call:
        yield call


@pytest.fixture(scope="session")
def config_of(tmp_path_factory, tokenizer_path, pictures, clips, robot, arm):
    """A family's config in float32, with no run folder."""

    @cache
    def wan(version):
        return {"kind": "wan", "pretrained": str(write_wan_pipeline(tmp_path_factory.mktemp("wan"), version))}

    def config_of(family):
        data = {"path": str(clips), "size": "32x32", "frames": 5, "global_batch_size": 2, "held_out": 1}
        tokenizer = {"dtype": "float32"} | ({} if family.startswith("wan") else {"path": str(tokenizer_path)})
        objective = {}
        if family == "dit":
            model = {"hidden_size": 32, "depth": 2, "num_heads": 2, "patch_size": 2}
            data |= {"path": str(pictures), "frames": 1, "global_batch_size": 4}
        elif family == "mot_sound_experts":
            model = _MOT | _EXPERTS | {"sound": {"enabled": True}, "predict_text_tokens": True}
            data |= {"size": "32x16,16x16", "global_batch_size": 4, "held_out": 1}
        elif family == "mot_actions":
            model = _MOT
            data |= {"path": str(robot), "size": "32x16"}
        elif family == "mot_policy":
            model = _MOT | {"tasks": {"actions_only": 2, "policy": 1}}
            chosen = {"cameras": ["top", "wrist"], "state": [STATE], "relative": ["action.x"]}
            data |= {"path": str(arm), "size": "16x16", "robot": chosen}
        elif family == "wan21_lora":
            model = wan("2.1") | {"lora": {"rank": 2}, "caption_dropout": 0.3}
            data |= {"size": "32x16"}
        elif family in ("wan_forcing", "wan_dmd"):
            causal = {"frames_per_block": 1, "window_frames": 2, "sink_frames": 1, "relative_rope": True}
            model, data = wan("2.1") | {"causal": causal}, data | {"size": "32x16", "frames": 9}
            objective = {"kind": "teacher_forcing", "context_noise": 0.1}
            if family == "wan_dmd":
                model |= {"lora": {"rank": 2}, "causal": causal | {"distilled_steps": 2}}
                objective = {"kind": "dmd", "student_every": 1}
        else:
            model = wan("2.2") | {"image_to_video": 0.5}
        trainer = {"max_iter": 4, "logging_iter": 1, "validation_iter": 2, "precision": "float32"}
        sections = {"data": data, "tokenizer": tokenizer, "model": model, "objective": objective}
        return sections | {"optimizer": {"lr": 3e-3}, "trainer": trainer}

    return config_of


@pytest.fixture(
    params=[
        "dit",
        "mot_sound_experts",
        "mot_actions",
        "mot_policy",
        "wan21_lora",
        "wan22_ti2v",
        "wan_forcing",
        "wan_dmd",
    ]
)
def family(request):
    return request.param


@pytest.fixture(scope="session")
def dinov2(tmp_path_factory):
    from transformers import Dinov2Config, Dinov2Model

    config = Dinov2Config(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, image_size=28, patch_size=14)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        Dinov2Model(config).save_pretrained(folder := tmp_path_factory.mktemp("dinov2"))
    return folder
