"""Every command gives the CPU's results on the second device, and on CUDA where there is one."""

from typing import NamedTuple

import pytest
import torch
from builders import metric
from second_device import commands
from second_device.child import child_on, here
from second_device.results import assert_same_results

import halation
from halation.callbacks import Callback


class Pair(NamedTuple):
    cpu: object
    device: object
    tolerance: float


@pytest.fixture(scope="module", params=["second", pytest.param("cuda", marks=pytest.mark.gpu)])
def pair(request):
    if request.param == "second":
        yield Pair(here, request.getfixturevalue("second"), 1e-5)
    else:
        # CUDA adds in another order, and Adam magnifies the difference wherever a gradient is near zero.
        with child_on("cpu") as cpu:
            yield Pair(cpu, here, 1e-3)


def test_train_sample_eval_and_export(pair, family, config_of, clips, robot, dinov2, tmp_path):
    config = config_of(family)
    for name in ("cpu", "device"):
        extras = {"wan21_lora": [f"data.cache={tmp_path / name / 'cache'}"], "dit": ["data.num_workers=1"]}
        getattr(pair, name)(commands.train, config, tmp_path / name, *extras.get(family, []))
    assert_same_results(tmp_path / "device", tmp_path / "cpu", pair.tolerance)
    run = tmp_path / "cpu/run"
    assert metric(run, "val/loss") and metric(run, "mfu/avg_flops_per_step") and list(run.glob("samples/*.png"))
    if family.startswith("mot"):
        assert metric(run, "train/loss_sound" if family == "mot_sound_experts" else "train/loss_action")

    options = {
        "dit": ["--class-ids", "0,2"],
        "mot_actions": ["--task", "policy", "--input", robot / "top.mp4"],
        "wan22_ti2v": ["--prompt", "A clip", "--input", clips / "still.png"],
    }.get(family, ["--prompt", "A clip"])
    features = None if family in ("mot_actions", "mot_policy") else dinov2  # So few episodes give no distance.
    for name in ("cpu", "device"):
        getattr(pair, name)(commands.use, run, tmp_path / f"{name}_uses", features, options)
    assert_same_results(tmp_path / "device_uses", tmp_path / "cpu_uses", pair.tolerance)


@pytest.mark.parametrize("family", ["wan21_lora", "wan22_ti2v"])
def test_encode_and_decode(pair, family, config_of, clips, tmp_path):
    for name in ("cpu", "device"):
        tokenizer = config_of(family)["model"]["pretrained"]
        getattr(pair, name)(commands.encode_and_decode, clips, tokenizer, tmp_path / name)
    assert_same_results(tmp_path / "device", tmp_path / "cpu", pair.tolerance)


def test_fit_tokenizer(pair, clips, tmp_path):
    for name in ("cpu", "device"):
        getattr(pair, name)(commands.fit_tokenizer, clips, tmp_path / name)
    assert_same_results(tmp_path / "device", tmp_path / "cpu", pair.tolerance)


@pytest.mark.parametrize("family", ["dit", "mot_sound_experts", "wan21_lora"])
def test_a_plan_counts_the_same_work(pair, family, config_of, tmp_path):
    cpu, device = (call(commands.plan, config_of(family), tmp_path / "plan.yaml") for call in (pair.cpu, pair.device))
    assert cpu["hardware"] != device["hardware"] and device["fits"]
    for key in ("parameters", "trained_parameters", "tokens_per_step", "micro_batches", "flops", "cache_bytes"):
        assert device[key] == cpu[key], key


class LeavesOneBehind(Callback):
    def on_train_start(self, model, iteration):
        layer = next(each for each in model.blocks[0].modules() if isinstance(each, torch.nn.Linear))
        layer.weight = torch.nn.Parameter(layer.weight.cpu())


def train_with_a_weight_on_the_cpu(config, run):
    halation.train(config, [f"job.path_local={run}"], [LeavesOneBehind()])


def test_a_tensor_that_is_left_on_the_cpu_fails(second, config_of, run):
    with pytest.raises(RuntimeError, match=r"same device, in aten\.\w+.* at halation/models/linear.py"):
        second(train_with_a_weight_on_the_cpu, config_of("dit"), run)
