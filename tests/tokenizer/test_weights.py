"""Every way of storing a tokenizer, whole and broken."""

import json
import os
import shutil

import pytest
import torch
from diffusers import AutoencoderKLWan
from huggingface_hub import constants as hub
from oracles import diffusers_encode, diffusers_vae, random_pixels, relative_error
from safetensors.torch import load_file, save_file

from halation import HalationError, load_tokenizer
from halation.geometry import WAN21, WAN22
from halation.tokenizer.published import PUBLISHED_STATISTICS
from halation.tokenizer.weights import build_vae, save_tokenizer

WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.fixture
def folder(tokenizer_path, tmp_path):
    return shutil.copytree(tokenizer_path, tmp_path / "vae")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(("name", "shape"), [("wan21", WAN21), ("wan22", WAN22)])
def test_every_published_key_and_statistic_maps(shared, name, shape):
    shapes = json.loads((shared / "golden/wan_full_size_shapes.json").read_text())[name]
    vae = build_vae({key: torch.empty(size, device="meta") for key, size in shapes.items()}, name)
    assert vae.shape == shape and len(vae.state_dict()) == len(shapes)
    published = json.loads((shared / "golden/wan_latent_stats.json").read_text())[name]
    assert {key: list(values) for key, values in PUBLISHED_STATISTICS[shape.version].items()} == published


def test_original_names_in_safetensors_and_in_a_folder(shared, tmp_path):
    original = shared / "golden/wan22_tiny.pth"
    save_file(torch.load(original, weights_only=True), tmp_path / "vae.safetensors")
    shutil.copy(original, tmp_path / "Wan2.2_VAE.pth")
    sources = (original, tmp_path / "vae.safetensors", tmp_path)
    assert len({load_tokenizer(source).fingerprint for source in sources}) == 1


@pytest.mark.parametrize(
    "options", [{}, {"max_shard_size": "200KB"}, {"safe_serialization": False}, {"variant": "fp32"}]
)
def test_pipeline_folders_as_diffusers_writes_them(tokenizer_path, tmp_path, options):
    AutoencoderKLWan.from_pretrained(tokenizer_path).save_pretrained(tmp_path / "vae", **options)
    assert load_tokenizer(tmp_path).fingerprint == load_tokenizer(tokenizer_path).fingerprint


def test_a_weights_file_finds_the_config_beside_it(tokenizer_path):
    assert load_tokenizer(tokenizer_path / WEIGHTS).fingerprint == load_tokenizer(tokenizer_path).fingerprint


@pytest.mark.parametrize("subfolder", ["", "vae"])
def test_hub_ids(tokenizer_path, tmp_path, monkeypatch, subfolder):
    repository, commit = tmp_path / "models--studio--wan", "a" * 40
    shutil.copytree(tokenizer_path, repository / "snapshots" / commit / subfolder)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(hub, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)
    assert load_tokenizer("studio/wan").fingerprint == load_tokenizer(tokenizer_path).fingerprint
    with pytest.raises(HalationError, match=r"studio/misspelt does not exist here.* the Hub cannot be reached"):
        load_tokenizer("studio/misspelt")


@pytest.mark.parametrize("version", ["2.1", "2.2"])
def test_diffusers_opens_what_we_save(version, tmp_path):
    vae = diffusers_vae(version)
    vae.save_pretrained(tmp_path / "theirs")
    tokenizer = load_tokenizer(tmp_path / "theirs")
    save_tokenizer(tokenizer.vae, vae.config.latents_mean, vae.config.latents_std, tmp_path / "ours")
    reopened = AutoencoderKLWan.from_pretrained(tmp_path / "ours").requires_grad_(False)
    torch.testing.assert_close(reopened.state_dict(), vae.state_dict(), rtol=0, atol=0)
    assert relative_error(diffusers_encode(reopened, random_pixels(1, 5)), tokenizer.encode(random_pixels(1, 5))) < 1e-4


def test_the_fingerprint_follows_weights_and_statistics_but_not_dtype(folder):
    original = load_tokenizer(folder).fingerprint
    assert load_tokenizer(folder, torch.bfloat16).fingerprint == original
    edit_config(folder, latents_mean=[0, 0, 0, 0])
    restated = load_tokenizer(folder).fingerprint
    weights = load_file(folder / WEIGHTS)
    save_file({**weights, "quant_conv.bias": weights["quant_conv.bias"] + 1}, folder / WEIGHTS)
    assert len({original, restated, load_tokenizer(folder).fingerprint}) == 3


def test_pickled_code_is_not_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": Payload()}, tmp_path / "vae.pth")
    with pytest.raises(HalationError, match="pickled code is never run"):
        load_tokenizer(tmp_path / "vae.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["vae.pth", "vae.safetensors"])
@pytest.mark.parametrize("kept", [0, 0.001, 0.5])
def test_a_cut_off_file_is_named(tokenizer_path, tmp_path, name, kept):
    path = tmp_path / name
    (torch.save if name == "vae.pth" else save_file)(load_file(tokenizer_path / WEIGHTS), path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(HalationError, match=name):
        load_tokenizer(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"decoder.conv_out.bias": None}, "decoder.conv_out.bias is missing"),
        ({"encoder.conv_in.weight": None}, "has no encoder.conv_in.weight"),
        ({"extra": torch.zeros(1)}, "extra is unknown"),
        ({"quant_conv.bias": torch.zeros(3)}, r"quant_conv.bias is \[3\], not \[8\]"),
    ],
)
def test_weights_that_do_not_fit_are_named(folder, change, message):
    weights = load_file(folder / WEIGHTS) | change
    save_file({name: value for name, value in weights.items() if value is not None}, folder / WEIGHTS)
    with pytest.raises(HalationError, match=message):
        load_tokenizer(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"latents_std": [1, 1]}, "each of its 4 latent channels"),
        ({"latents_std": [1, 1, 0, 1]}, "positive latents_std"),
        ({"is_residual": True}, "is_residual"),
        ({"_class_name": "AutoencoderKL"}, "holds no single Wan VAE"),
        ({"_halation_format_version": 2}, "format version 2"),
    ],
)
def test_configs_that_do_not_fit_are_named(folder, change, message):
    edit_config(folder, **change)
    with pytest.raises(HalationError, match=message):
        load_tokenizer(folder)


def test_other_bad_sources(folder, tmp_path):
    with pytest.raises(HalationError, match="dtype is one of"):
        load_tokenizer(folder, torch.int8)
    with pytest.raises(HalationError, match="nowhere does not exist"):
        load_tokenizer(tmp_path / "nowhere")
    (folder / WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(HalationError, match="git lfs pull"):
        load_tokenizer(folder)
    (folder / WEIGHTS).unlink()
    with pytest.raises(HalationError, match="download may not have finished"):
        load_tokenizer(folder)


def test_a_device_that_does_not_report_its_memory_gets_the_fixed_budget(tokenizer_path):
    assert load_tokenizer(tokenizer_path, device="meta").memory_budget == 16 * 2**30
