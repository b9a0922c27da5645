import json
import re
import shutil

import pytest
import torch
from builders import invoke, run_halation
from oracles import diffusers_vae

import halation
from halation import HalationError
from halation.callbacks.hardware import DATA_SHEETS
from halation.geometry import WAN21, WAN22
from halation.jobs.plan import describe, plan
from halation.jobs.plan.tokenizer import find_shape

GIB = 2**30
DIT = {"data": {"size": "512x512", "global_batch_size": 256}, "model": {"preset": "XL"}, "trainer": {"max_iter": 10}}
SUPER = """
job: {path_local: "???"}
data: {path: "???", size: 720, frames: 121, global_batch_size: 1024}
tokenizer: {path: "???"}
model: {kind: mot, preset: Super, token_budget: 32768}
trainer: {max_iter: 1000}
"""
LONG_CLIPS = {
    "data": {"size": "512x512", "frames": 201, "global_batch_size": 4, "cache": "latents"},
    "tokenizer": {"path": "Wan2.1_VAE.pth", "memory_budget_gib": 1},
    "model": {"kind": "mot", "preset": "2B", "num_hidden_layers": 12, "token_budget": None},
    "trainer": {"max_iter": 1},
}


def test_the_command_prints_json_alone(config_path):
    planned = json.loads(invoke("plan", config_path, "trainer.max_iter=100", "--json"))
    assert planned["fits"] and not planned["is_estimate"] and not planned["assumptions"]
    assert planned["memory"]["runtime"] > 100 * 2**20
    assert min(planned[key] for key in ("parameters", "flops_per_step", "seconds_per_step", "cache_bytes")) > 0
    assert planned["seconds"].keys() == {"model", "tokenizer", "optimizer", "reading"}
    assert planned["total_seconds"] == pytest.approx(100 * planned["seconds_per_step"])


def test_named_hardware_is_an_estimate_with_its_assumptions(config_path):
    text = invoke("plan", config_path, "--hardware", "h100", "--devices", "8")
    assert text.startswith("An estimate") and "8 x H100" in text
    assert "989 TFLOPS" in text and "It fits in 80 GiB." in text


@pytest.mark.parametrize(("steps", "pays"), [(0, False), (2, False), (20, True)])
def test_caching_pays_once_the_run_repeats_samples(config_path, steps, pays):
    planned = plan(config_path, [f"trainer.max_iter={steps}"], "H100")
    assert planned.caching.pays == pays == ("Set data.cache" in describe(planned))
    assert planned.caching.saved_seconds / planned.caching.fill_seconds == pytest.approx(8 * steps / 42)


def test_sharding_divides_the_state_and_costs_messages():
    whole, sharded = (plan(DIT, [f"parallel.shard_size={size}"], "H100", 8) for size in (1, 8))
    floats = 4 * whole.parameters
    assert (whole.memory["weights"], whole.memory["optimizer"], whole.memory["ema"]) == (floats, 2 * floats, floats)
    assert sharded.memory["optimizer"] == pytest.approx(2 * floats / 8, rel=0.001)
    assert whole.sent_bytes == {"replicas": 2 * floats * 7 / 8}
    # Gathered twice, in bfloat16.
    assert sharded.sent_bytes == pytest.approx({"weights": floats * 7 / 8, "gradients": floats * 7 / 8}, rel=0.02)
    assert whole.flops_per_step == sharded.flops_per_step
    # The messages hide behind the arithmetic, but not FSDP's copies of them, which are read and written.
    assert "communication" not in whole.seconds
    assert sharded.seconds["communication"] == pytest.approx(2 * 2 * floats / (0.8 * 3350e9), rel=0.02)


def test_sequence_parallelism_trades_each_layers_heads():
    planned = plan(DIT, ["parallel.sequence_parallel_size=4"], "H100", 8)
    own_tokens, width, depth = planned.tokens_per_step // 8, 1152, 28
    # Queries, keys, values and results, forward and backward, in bfloat16; a quarter stays where it is.
    assert planned.sent_bytes["sequence"] == pytest.approx(own_tokens * width * depth * 4 * 2 * 2 * 3 / 4)
    alone = plan(DIT, ["parallel.sequence_parallel_size=4", "parallel.shard_size=1"], "H100", 8)
    in_links = alone.sent_bytes["sequence"] / (0.7 * 450e9)
    assert alone.seconds["communication"] == pytest.approx(in_links + alone.micro_batches * depth * 4 * 5e-6)


@pytest.mark.parametrize(
    ("config", "overrides", "devices", "memory", "keys"),
    [
        (DIT, [], 1, 40, ["trainer.grad_accum_iter"]),
        (DIT, ["parallel.shard_size=1", "trainer.grad_accum_iter=32"], 8, 12, ["parallel.shard_size"]),
        (LONG_CLIPS, [], 4, 40, ["model.activation_checkpointing.mode"]),
    ],
)
def test_the_remedy_makes_the_job_fit(config, overrides, devices, memory, keys):
    planned = plan(config, overrides, "H100", devices, memory)
    assert not planned.fits and planned.remedy.fits
    assert [change.partition("=")[0] for change in planned.remedy.overrides] == keys
    assert " ".join(planned.remedy.overrides) in describe(planned)
    mended = plan(config, overrides + planned.remedy.overrides, "H100", devices, memory)
    assert mended.fits and mended.peak_memory_bytes == planned.remedy.peak_memory_bytes


@pytest.mark.slow
def test_the_remedy_is_no_stronger_than_it_has_to_be():
    (change,) = plan(DIT, [], "H100", 1, 24).remedy.overrides
    key, count = change.split("=")
    assert not plan(DIT, [f"{key}={int(count) // 2}"], "H100", 1, 24).fits


@pytest.mark.slow
def test_a_clip_too_long_for_one_device_is_split():
    overrides = ["model.activation_checkpointing.mode=full", "data.frames=401"]
    needed = plan(LONG_CLIPS, overrides, "H100", 4).peak_memory_bytes / GIB
    remedy = plan(LONG_CLIPS, overrides, "H100", 4, 0.8 * needed).remedy
    assert remedy.fits and "parallel.sequence_parallel_size=2" in remedy.overrides


def test_lora_is_the_last_resort_and_needs_no_weights(wan_config_path, tmp_path):
    source = re.search(r"pretrained: (.*)", wan_config_path.read_text())[1]
    folder = shutil.copytree(source, tmp_path / "wan", ignore=shutil.ignore_patterns("*.safetensors"))
    stated = json.loads((path := folder / "transformer" / "config.json").read_text())
    sizes = {"num_attention_heads": 40, "attention_head_dim": 128, "ffn_dim": 13824, "num_layers": 40}
    path.write_text(json.dumps(stated | sizes))

    remedy = plan(wan_config_path, [f"model.pretrained={folder}", "trainer.precision=auto"], "H100").remedy
    assert remedy.fits and remedy.overrides == ["model.lora.rank=32"]


def test_a_loop_over_the_experts_is_named_and_counted(monkeypatch):
    model = {"kind": "mot", "preset": "2B", "num_hidden_layers": 2, "num_experts": 8, "num_experts_per_tok": 2}
    config = LONG_CLIPS | {"data": {"size": "64x64", "global_batch_size": 1}, "model": model}
    grouped = plan(config, ["model.moe_intermediate_size=256"], "H100")
    monkeypatch.setitem(DATA_SHEETS, "H100", DATA_SHEETS["H100"]._replace(has_grouped_matmul=False))
    looped = plan(config, ["model.moe_intermediate_size=256"], "H100")
    assert "grouped matmul" in describe(looped) and "grouped matmul" not in describe(grouped)
    assert looped.seconds["model"] > grouped.seconds["model"]


def test_previews_are_planned_beside_the_peak():
    preview = ["callbacks.dit_image_sample={}", "trainer.grad_accum_iter=64"]
    assert "preview" not in describe(plan(DIT, preview[1:], "H100"))
    assert "which fits" in " ".join(plan(DIT, preview, "H100").assumptions)
    assert "previews will be skipped" in " ".join(plan(DIT, preview, "H100", 1, 8).assumptions)


def test_a_job_that_nothing_would_fit_says_so():
    planned = plan(DIT, [], "H100", 1, 8)
    assert not planned.remedy.fits and 8 * GIB < planned.remedy.peak_memory_bytes < planned.peak_memory_bytes
    assert "more or larger devices" in describe(planned)


@pytest.mark.parametrize(
    "override",
    [
        "trainer.grad_accum_iter=3",
        "parallel.sequence_parallel_size=2",
        "data.size=30x30",
        "data.frames=5",
        "data.held_out=42",
        "model.dept=3",
        "callbacks.mfu.every=1",
    ],
)
def test_what_training_refuses_is_refused_in_its_words(config_path, train, override):
    with pytest.raises(HalationError) as refusal:
        train(override)
    with pytest.raises(HalationError, match=re.escape(str(refusal.value))):
        plan(config_path, [override])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hardware": "H1000"}, "--hardware H1000 is not listed.*H100"),
        ({"devices": 0}, "--devices must be at least 1"),
        ({"memory_gib": float("nan")}, "--memory must be a positive number"),
        ({"devices": 3}, "which 3 data-parallel ranks cannot share"),
        ({"devices": 4, "overrides": ["parallel.sequence_parallel_size=4"]}, "does not divide the model's 2"),
    ],
)
def test_mistakes_are_named(config_path, arguments, message):
    with pytest.raises(HalationError, match=message):
        plan(config_path, **arguments)


def test_absent_data_is_assumed_and_said_to_be(mot_config_path, tmp_path):
    overrides = [f"data.path={tmp_path / 'later'}", "model.tasks={policy: 1}", "model.sound.enabled=true"]
    planned = plan(mot_config_path, overrides, "H100")
    (assumption,) = (line for line in planned.assumptions if "later does not exist" in line)
    assert "clips of 9 frames" in assumption and "sound" in assumption and "an action for each frame" in assumption


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", WAN21),
        ("Wan-AI/Wan2.2-T2V-A14B", WAN21),
        ("Wan-AI/Wan2.2-TI2V-5B-Diffusers", WAN22),
        ("/not/yet/Wan2.2_VAE.pth", WAN22),
        ("/not/yet/there", WAN22),
    ],
)
def test_an_absent_tokenizer_is_told_by_its_name(name, shape):
    found, assumption = find_shape(name)
    assert found == shape and name in assumption


@pytest.mark.parametrize("version", ["2.1", "2.2"])
def test_a_local_tokenizer_gives_the_shape_that_loading_finds(tmp_path, version):
    vae = diffusers_vae(version, dim_mult=[1, 1, 2, 2], num_res_blocks=1)
    vae.save_pretrained(tmp_path / "folder")
    torch.save(vae.state_dict(), tmp_path / "Wan2.1_VAE.pth")
    loaded = halation.load_tokenizer(tmp_path / "folder").vae.shape
    assert find_shape(str(tmp_path / "folder")) == find_shape(str(tmp_path / "Wan2.1_VAE.pth")) == (loaded, None)


@pytest.mark.slow
def test_super_on_1024_devices_is_planned_without_its_memory(tmp_path):
    (tmp_path / "super.yaml").write_text(SUPER)
    (tmp_path / "sitecustomize.py").write_text(
        "import atexit, pathlib, sys\n"
        "atexit.register(lambda: print(pathlib.Path('/proc/self/status').read_text(), file=sys.stderr))\n"
    )
    arguments = ["plan", tmp_path / "super.yaml", "--hardware", "H100", "--devices", 1024, "--json"]
    done = run_halation(*arguments, env={"PYTHONPATH": str(tmp_path)})
    planned = json.loads(done.stdout)
    assert int(re.search(r"VmHWM:\s*(\d+) kB", done.stderr)[1]) * 1024 < 2e9
    assert "warning" not in done.stderr
    tower = 64 * 5120 * (2 * 64 * 128 + 2 * 8 * 128 + 3 * 25600)
    assert planned["parameters"] == pytest.approx(2 * tower, rel=0.001)
    assert not planned["fits"] and planned["remedy"]["fits"]
