import copy

import peft
import pytest
import torch
from causal_oracle import dense_teacher_forced, frame_mask
from diffusers import WanTransformer3DModel

import halation
from halation import HalationError
from halation.models import CausalWan
from halation.models.causal.config import CausalConfig
from halation.models.wan.causal.network import CausalCall
from halation.tokenizer.block_decoder import BlockDecoder

# frames, block, window, sink
LAYOUTS = [(6, 2, None, 0), (8, 2, 5, 1), (9, 3, 4, 0), (6, 1, 3, 2), (8, 2, 5, 3), (2, 2, None, 0)]
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture
def transformer(wan_variant):
    return WanTransformer3DModel.from_pretrained(wan_variant("wan21-t2v-14b"), subfolder="transformer")


def inputs(frames, prompts=None):
    random = torch.Generator().manual_seed(frames)
    noisy, clean = torch.randn(2, 2, 4, frames, 4, 6, generator=random)
    text = torch.randn(2, *([prompts] if prompts else []), 5, 16, generator=random)
    return noisy, clean, 1000 * torch.rand(2, frames, generator=random), text


def streamed(net, noisy, clean, timesteps, text):
    cache, block, outputs = net.new_cache(), net.causal.frames_per_block, []
    for place, (x, past, t) in enumerate(
        zip(noisy.split(block, 2), clean.split(block, 2), timesteps.split(block, 1), strict=True)
    ):
        prompt = text[:, place] if text.ndim == 4 else text
        outputs.append(net.step(x, t, prompt, cache))
        net.step(past, t * 0, prompt, cache, keep=True)
    return torch.cat(outputs, 2)


def with_gradients(transformer, function, noisy, clean, timesteps, text):
    leaves = [each.clone().requires_grad_() for each in (noisy, clean, text)]
    output = function(*leaves[:2], timesteps, leaves[2])
    sources = [*leaves, *(each for each in transformer.parameters() if each.requires_grad)]
    return output, torch.autograd.grad((output * noisy.cos()).sum() / 10, sources, materialize_grads=True)


@pytest.mark.parametrize("by_block", [False, True])
@pytest.mark.parametrize(("frames", "block", "window", "sink"), LAYOUTS)
def test_teacher_forcing_and_streaming_equal_diffusers_blocks_under_a_dense_mask(
    transformer, frames, block, window, sink, by_block
):
    given, net = inputs(frames, by_block and frames // block), CausalWan(transformer, block, window, sink)
    seen = frame_mask(frames, block, window, sink)
    expected = with_gradients(transformer, lambda *x: dense_teacher_forced(transformer, *x, seen), *given)
    torch.testing.assert_close(with_gradients(transformer, net.teacher_forced, *given), expected, **CLOSE)
    # Checkpoints run again after the cache has moved on, and must still find the keys that they had.
    transformer.enable_gradient_checkpointing()
    torch.testing.assert_close(with_gradients(transformer, lambda *x: streamed(net, *x), *given), expected, **CLOSE)


def test_a_transformer_in_float64_is_taken_too(transformer):
    expected = CausalWan(transformer, 2).teacher_forced(*inputs(4))
    found = CausalWan(transformer.double(), 2).teacher_forced(*(each.double() for each in inputs(4)))
    torch.testing.assert_close(found, expected.double(), **CLOSE)


def test_an_adapter_of_any_name_is_trained_and_the_transformer_stays_an_ordinary_one(transformer):
    net, given = CausalWan(transformer, 2), inputs(4)
    settings = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["to_k", "to_v", "net.2"], init_lora_weights=False)
    transformer.add_adapter(settings, "mine")
    before = transformer(given[0], given[2][:, 0], given[3]).sample
    expected = with_gradients(transformer, lambda *x: dense_teacher_forced(transformer, *x, frame_mask(4, 2)), *given)
    torch.testing.assert_close(with_gradients(transformer, net.teacher_forced, *given), expected, **CLOSE)
    assert transformer(given[0], given[2][:, 0], given[3]).sample.equal(before)


@pytest.mark.parametrize("changed", range(4))
def test_a_later_block_changes_no_earlier_output(transformer, changed):
    net, given = CausalWan(transformer, 2), inputs(6, 3)
    other = [each.clone() for each in given]
    (other[changed][:, :, 2:4] if changed < 2 else other[2][:, 2:4] if changed == 2 else other[3][:, 1]).add_(1)
    before, after = (net.teacher_forced(*each).split(2, 2) for each in (given, other))
    assert [one.equal(two) for one, two in zip(before, after, strict=True)] == [True, changed == 1, changed in (0, 2)]


@torch.no_grad()
def test_a_stream_passes_the_end_of_the_table_of_positions_in_a_cache_of_one_size(transformer):
    larger = WanTransformer3DModel.from_config(transformer.config | {"rope_max_seq_len": 64})
    larger.load_state_dict(transformer.state_dict())
    net, given = CausalWan(transformer, 4, 7, 1), inputs(40)
    expected = dense_teacher_forced(larger, *given, frame_mask(40, 4, 7, 1))
    assert transformer.config.rope_max_seq_len < 40
    torch.testing.assert_close(streamed(net, *given), expected, **CLOSE)
    cache = net.new_cache()
    for block in given[1].split(4, 2):
        net.step(block, torch.zeros(2, 4), given[3], cache, keep=True)
    assert {x.untyped_storage().nbytes() for heads in cache.layers.values() for x in heads} == {2 * 7 * 6 * 24 * 4}


def test_a_shots_sink_takes_the_place_of_the_oldest_frames_until_the_next_cut():
    causal = CausalConfig(frames_per_block=2, window_frames=7, sink_frames=1, shot_sink=True)
    seen = [causal.seen(start, (4, 12)) for start in (4, 8, 10, 12)]
    assert seen == [[0, 1, 2, 3], [0, 4, 5, 6, 7], [0, 4, 7, 8, 9], [0, 8, 9, 10, 11]]


@torch.no_grad()
@pytest.mark.parametrize("relative", [False, True])
def test_each_sample_has_its_own_cuts_in_teacher_forcing_and_in_a_stream(transformer, relative):
    keys = {"window_frames": 4, "sink_frames": 1, "shot_sink": True, "shot_offset": 3, "relative_rope": relative}
    net, cuts, (noisy, clean, times, text) = CausalWan(transformer, 1), [(2,), (1, 5)], inputs(8)
    call = CausalCall(causal := CausalConfig(frames_per_block=1, **keys), cuts=cuts)
    forced, cache, steps = net(noisy, times, text, None, call._replace(clean=clean)), net.new_cache(), []
    for frame in ([each] for each in range(8)):
        steps.append(net(noisy[:, :, frame], times[:, frame], text, None, call._replace(cache=cache)))
        net(clean[:, :, frame], torch.zeros(2), text, None, call._replace(cache=cache, keeps=True, is_read=False))
    torch.testing.assert_close(torch.cat(steps, 2), forced, **CLOSE)
    for row, positions in enumerate([[0, 1, 5, 6, 7, 8, 9, 10], [0, 4, 5, 6, 7, 11, 12, 13]]):
        seen = torch.eye(16, dtype=torch.bool)
        for frame in range(8):
            seen[frame::8, causal.seen(frame, cuts[row])] = True
        own = (each[[row]] for each in (noisy, clean, times, text))
        expected = dense_teacher_forced(transformer, *own, seen, positions)
        assert torch.allclose(forced[[row]], expected, **CLOSE) != relative


@torch.no_grad()
def test_relative_positions_number_the_frames_in_sight_from_zero(transformer):
    (one_layer := copy.deepcopy(transformer)).blocks = transformer.blocks[:1]
    noisy, clean, times, text = inputs(9)
    causal = CausalConfig(frames_per_block=1, window_frames=4, sink_frames=2, relative_rope=True)
    found = CausalWan(one_layer, 1)(noisy, times, text, None, CausalCall(causal, clean))
    kept = [0, 1, 7, 8]
    expected = dense_teacher_forced(
        one_layer, noisy[:, :, kept], clean[:, :, kept], times[:, kept], text, frame_mask(4, 1)
    )
    torch.testing.assert_close(found[:, :, -1], expected[:, :, -1], **CLOSE)


@pytest.mark.parametrize("variant", ["wan21-t2v-14b", "wan22-ti2v-5b"])
@pytest.mark.parametrize("block", [1, 3])
def test_decoding_block_by_block_equals_one_whole_decode(wan_variant, variant, block):
    tokenizer = halation.load_tokenizer(wan_variant(variant), torch.float32)
    latents = torch.randn(2, tokenizer.latent_ch, 3 * block, 2, 2, generator=torch.Generator().manual_seed(0))
    pieces = list(map(BlockDecoder(tokenizer).decode, latents.split(block, 2)))
    assert [each.shape[2] for each in pieces] == [4 * block - 3, 4 * block, 4 * block]
    torch.testing.assert_close(torch.cat(pieces, 2), tokenizer.decode(latents), **CLOSE)


def test_bad_calls_are_refused(transformer):
    net, (noisy, clean, times, text) = CausalWan(transformer, 2), inputs(4)
    net.step(noisy[:, :, :2], times[:, :2], text, cache := net.new_cache(), keep=True)
    for message, call in {
        "window_frames is 3, and must hold the sink of 2 frames and a block of 2": lambda: CausalWan(
            transformer, 2, 3, 2
        ),
        "frames_per_block": lambda: CausalWan(transformer, 0),
        "takes a WanTransformer3DModel": lambda: CausalWan(torch.nn.Linear(1, 1), 1),
        "5 latent frames do not fill blocks of 2": lambda: net.teacher_forced(*inputs(5)),
        "3 prompts for each clip, which has 2 blocks": lambda: net.teacher_forced(*inputs(4, 3)),
        "clean must have the shape": lambda: net.teacher_forced(noisy, clean[:1], times, text),
        "timesteps must be": lambda: net.teacher_forced(noisy, clean, times[:, :2], text),
        "one block of 2": lambda: net.step(noisy, times, text, net.new_cache()),
        "the cache holds blocks of the shape": lambda: net.step(noisy[:, :, :2, :2], times[:, :2], text, cache),
    }.items():
        with pytest.raises(HalationError, match=message):
            call()
