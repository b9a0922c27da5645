"""The tuned path. Most tests run its passes uncompiled, which is the same arithmetic and takes no compile time."""

import copy

import pytest
import torch
import torch.nn.functional as F
from builders import counted_flops, diffusers_decode, diffusers_encode, diffusers_vae, random_pixels, relative_error
from hypothesis import given
from hypothesis import strategies as st

from halation import load_tokenizer
from halation.tokenizer import WanTokenizer, winograd


@pytest.fixture(scope="module", params=["2.1", "2.2"])
def wide(request, tmp_path_factory):
    """Wide enough that every encoder stage takes a Winograd strategy."""
    vae = diffusers_vae(request.param, width=64, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    folder = tmp_path_factory.mktemp("wide")
    vae.save_pretrained(folder)
    return vae, folder


@pytest.fixture
def uncompiled():
    with torch.compiler.set_stance("force_eager"):
        yield


@given(tile=st.sampled_from(sorted(winograd.TRANSFORMS)), length=st.integers(3, 14), padding=st.integers(0, 1))
def test_winograd_is_a_correlation(tile, length, padding):
    signal, taps = torch.randn(2, length, dtype=torch.float64), torch.randn(1, 3, dtype=torch.float64)
    expected = F.conv1d(signal[:, None], taps[None], padding=padding)[:, 0]
    bias, residual = torch.tensor(0.5), torch.randn_like(expected)
    pairs = zip(
        winograd.transform_data(signal, 1, tile, padding), winograd.transform_filter(taps, 1, tile), strict=True
    )
    actual = winograd.transform_output([data * tap for data, tap in pairs], 1, expected.shape[1], bias, residual)
    torch.testing.assert_close(actual, expected + bias + residual, rtol=0, atol=1e-12)


@pytest.mark.parametrize(("batch", "frames", "chunk"), [(3, 1, None), (2, 5, None), (1, 29, 12), (1, 21, None)])
def test_matches_diffusers(wide, uncompiled, batch, frames, chunk):
    vae, folder = wide
    tokenizer, pixels = load_tokenizer(folder).compile(), random_pixels(batch, frames, 48, 32)
    latents = diffusers_encode(vae, pixels)
    assert relative_error(tokenizer.encode(pixels, chunk_frames=chunk), latents) < 1e-4
    assert relative_error(tokenizer.decode(latents, chunk_frames=chunk), diffusers_decode(vae, latents)) < 1e-4


def test_counts_only_the_multiplies_that_it_does(wide, uncompiled):
    # In float64 the products are PyTorch's plain convs, which its counter can see.
    tokenizer, pixels = load_tokenizer(wide[1], torch.float64), random_pixels(1, 17)
    plain_latents, plain_flops = tokenizer.encode_and_count(pixels)
    latents, flops = tokenizer.compile().encode_and_count(pixels)
    assert relative_error(latents, plain_latents) < 1e-12
    assert flops == counted_flops(lambda: tokenizer.encode(pixels)) < plain_flops / 2


def test_bfloat16_arithmetic_is_as_exact_as_diffusers(wide, uncompiled):
    vae, folder = wide
    pixels = random_pixels(1, 9, 16, 32)
    exact = diffusers_encode(vae, pixels)
    theirs = diffusers_encode(torch.nn.Module.to(copy.deepcopy(vae), torch.bfloat16), pixels.bfloat16())
    # Built by hand, because on a CPU without bfloat16 instructions `load_tokenizer` would compute in float32.
    layers = load_tokenizer(folder).vae.bfloat16()
    tokenizer = WanTokenizer(layers, vae.config.latents_mean, vae.config.latents_std, torch.float32, "")
    assert relative_error(tokenizer.encode(pixels), exact) <= 1.25 * relative_error(theirs, exact)
    assert relative_error(tokenizer.compile().encode(pixels), exact) <= 1.25 * relative_error(theirs, exact)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_passes_match_diffusers_on_new_and_strided_input(wide, dynamic):
    vae, folder = wide
    tokenizer = load_tokenizer(folder).compile(dynamic)
    for pixels in (random_pixels(1, 33), random_pixels(2, 1, 32, 96)[..., ::2].transpose(3, 4)):
        latents = diffusers_encode(vae, pixels)
        assert relative_error(tokenizer.encode(pixels), latents) < 1e-4
    assert relative_error(tokenizer.decode(latents), diffusers_decode(vae, latents)) < 1e-4
