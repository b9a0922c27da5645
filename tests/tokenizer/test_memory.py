"""Peak memory, from PyTorch's own record of its allocations."""

import pytest
import torch
from oracles import diffusers_encode, diffusers_vae, peak_bytes, random_pixels, relative_error

from halation import load_tokenizer
from halation.geometry import WAN21, WAN22, Size
from halation.tokenizer.memory import DEFAULT_BUDGET, choose_sizes


@pytest.fixture(scope="module", params=["2.1", "2.2"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vae")
    diffusers_vae(request.param, width=16).save_pretrained(folder)
    return folder


def test_memory_does_not_grow_with_the_clip(folder):
    tokenizer, short, long = load_tokenizer(folder), random_pixels(1, 1 + 2 * 16), random_pixels(1, 1 + 20 * 16)
    assert 0 < peak_bytes(lambda: tokenizer.encode(long)) <= 1.02 * peak_bytes(lambda: tokenizer.encode(short))


@pytest.mark.parametrize(("version", "height", "width"), [("2.1", 2048, 16), ("2.2", 4096, 32)])
def test_an_encode_peaks_no_higher_than_diffusers(version, height, width, tmp_path):
    """Tall frames give a narrow VAE what a real one meets: pieces of four frames, and convs that do not unfold."""
    vae = diffusers_vae(version, width=16)
    vae.save_pretrained(tmp_path)
    tokenizer, pixels = load_tokenizer(tmp_path), random_pixels(1, 17, height, width)
    assert peak_bytes(lambda: tokenizer.encode(pixels)) <= peak_bytes(lambda: diffusers_encode(vae, pixels))


@pytest.mark.parametrize("direction", ["encode", "decode"])
@pytest.mark.parametrize(("batch", "frames"), [(24, 1), (6, 21)])
def test_a_budget_is_kept_and_changes_no_result(folder, caplog, direction, batch, frames):
    tokenizer, source = load_tokenizer(folder), random_pixels(batch, frames, 64, 64)
    work, source = getattr(tokenizer, direction), source if direction == "encode" else tokenizer.encode(source)
    expected, unbounded = work(source), peak_bytes(lambda: work(source))
    frame_bytes = 64 * 64 // tokenizer.vae.shape.patch**2 * 16 * 4
    tokenizer.memory_budget = frame_bytes * (40 if frames == 1 else {"encode": 100, "decode": 210}[direction])
    assert tokenizer.memory_budget < unbounded
    assert peak_bytes(lambda: work(source)) <= tokenizer.memory_budget
    assert relative_error(work(source), expected) < 1e-5 and not caplog.text


def test_a_budget_that_cannot_be_kept_is_reported_once(folder, caplog):
    tokenizer, pixels = load_tokenizer(folder), random_pixels(2, 13)
    expected, tokenizer.memory_budget = tokenizer.encode(pixels), 1
    for _ in range(2):
        assert relative_error(tokenizer.encode(pixels), expected) < 1e-5
    assert caplog.text.count("over its budget") == 1


@pytest.mark.parametrize(("shape", "dtype"), [(WAN22, torch.float32), (WAN21, torch.float32)])
def test_720p_is_planned_within_the_default_budget(shape, dtype):
    sizes = choose_sizes(shape, Size(1280, 720), 121, torch.empty(0, dtype=dtype), DEFAULT_BUDGET, decoding=False)
    assert sizes.peak_bytes <= DEFAULT_BUDGET
