import av
import numpy as np
import pytest
import torch
from builders import drifting, invoke
from causal_oracle import dense_teacher_forced, frame_mask
from diffusers import UniPCMultistepScheduler, WanPipeline
from models.causal.test_objectives import built, calls_of
from PIL import Image

import halation
from halation import HalationError
from halation.data.pixels import to_frames
from halation.objectives.teacher_forcing import TeacherForcing

LONG = "B" * 400  # A random network hardly notices a few tokens among the padding.
QUICK = {"num_steps": 2, "cfg_scale": 1}


@pytest.fixture(scope="module")
def model(forced_run):
    return halation.load(forced_run)


def whole(stream):
    return np.concatenate(list(stream))


@torch.no_grad()
def test_a_guided_stream_is_diffusers_solver_on_each_block_after_the_ones_before(wan_variant):
    folder = wan_variant("wan21-t2v-14b")
    model, pipeline = built(TeacherForcing, folder).models["model"], WanPipeline.from_pretrained(folder)
    seen = calls_of(model)
    made = model.generate("text_to_video", "A cat [0.8s] A dog", frames=21, num_steps=3, negative_prompt="No")
    noise = [x for x, timesteps, *_ in seen if timesteps.max() > 990][::2]
    latents = torch.cat(noise, 2)
    for block, prompt in enumerate(["A cat", "A cat", "A dog"]):
        texts = [
            pipeline.encode_prompt(each, do_classifier_free_guidance=False, max_sequence_length=512)[0][None]
            for each in (["A cat", "A cat", prompt], ["No"] * 3)
        ]
        (
            scheduler := UniPCMultistepScheduler.from_config(pipeline.scheduler.config, flow_shift=model.shift)
        ).set_timesteps(3)
        own = latents[:, :, 2 * block : 2 * block + 2]
        for timestep in scheduler.timesteps:
            given = latents, latents, timestep.float().expand(1, 6)
            cond, against = (
                dense_teacher_forced(pipeline.transformer, *given, x, frame_mask(6, 2, 5, 1)) for x in texts
            )
            velocity = against.lerp(cond, 3)[:, :, 2 * block : 2 * block + 2]
            own.copy_(scheduler.step(velocity, timestep, own.clone()).prev_sample)
    torch.testing.assert_close(made.pixels, model.tokenizer.decode(latents)[0].float(), rtol=0, atol=1e-3)


def test_a_stream_yields_blocks_and_a_longer_one_continues_a_shorter(model):
    blocks = []
    for frames in model.stream("A cat", frames=25, **QUICK):
        assert torch.is_grad_enabled() and not model.denoiser.is_sampling
        blocks.append(frames)
    assert [(each.shape, each.dtype) for each in blocks] == [((n, 16, 48, 3), np.uint8) for n in (5, 8, 8, 4)]
    assert (whole(blocks)[:13] == model.generate("A cat", frames=13, **QUICK)[0]).all()


def test_a_new_prompt_changes_only_the_blocks_from_its_frame_on(model):
    plain, planned = (whole(model.stream(each, frames=29, **QUICK)) for each in ("A", {0: "A", 6: LONG}))
    assert (plain == planned).all((1, 2, 3)).tolist() == [True] * 13 + [False] * 16
    for cut, mark in ((False, "[0.8s]"), (True, "[cut 0.8s]")):
        stream = model.stream({0: "A", 21: "Never"}, frames=29, **QUICK)
        blocks = [next(stream), next(stream)]
        stream.switch(LONG, cut=cut)
        assert ((live := whole([*blocks, *stream])) == planned).all() != cut
        assert (live == model.generate(f"A {mark} {LONG}", frames=29, **QUICK)[0]).all()


def test_a_run_may_choose_its_default_guidance_later(train_causal):
    train_causal("trainer.max_iter=0")
    assert halation.load(train_causal("trainer.max_iter=1", "model.causal.cfg_scale=1.5")).denoiser.recipe[:2] == (
        50,
        1.5,
    )


def test_sample_writes_an_mp4_past_the_table_of_positions(forced_run, model, tmp_path):
    frames = 4 * model.denoiser.sizes.rope_max_seq_len + 17
    invoke("sample", forced_run, "--out", tmp_path, "--prompt", "A", "--frames", frames, "--num-steps", 1)
    with av.open(tmp_path / "0.mp4") as container:
        found = np.stack([frame.to_ndarray(format="gray") for frame in container.decode(video=0)])
    expected = whole(model.stream("A", frames=frames, num_steps=1)) @ [0.2126, 0.7152, 0.0722]
    assert found.shape == expected.shape and np.corrcoef(found[-8:].ravel(), expected[-8:].ravel())[0, 1] > 0.9
    assert len(next(model.stream("A", frames=4_000_001, **QUICK))) == 5


@pytest.mark.parametrize("variant", ["wan22-ti2v-5b", "wan21-i2v-480p"])
def test_a_stream_starts_from_a_picture(train_causal, wan_variant, tmp_path, variant):
    Image.fromarray(drifting(1, 32, 32)[0]).save(first := tmp_path / "first.png")
    model = halation.load(
        train_causal(f"model.pretrained={wan_variant(variant)}", "data.size=32x32", "trainer.max_iter=1")
    )
    seen, tokenizer = calls_of(model.denoiser), model.denoiser.tokenizer
    clip = whole(model.stream("A", input=first, frames=141, **QUICK))
    pixels = torch.from_numpy(drifting(1, 32, 32)[0]).permute(2, 0, 1)[None, :, None] / 127.5 - 1
    if variant == "wan22-ti2v-5b":
        assert np.abs(clip[0] - to_frames(tokenizer.decode(tokenizer.encode(pixels))[0])[0].astype(int)).max() <= 1
        assert [bool(call[1].min() == 0) for call in seen[:5]] == [True, True, True, False, False]
    else:
        expected = tokenizer.encode(torch.nn.functional.pad(pixels, (0, 0, 0, 0, 0, 140)))
        torch.testing.assert_close(torch.cat([call[0][:, 8:] for call in seen[::3]], 2), expected, rtol=1e-4, atol=1e-4)


def test_bad_streams_are_refused_at_the_call(model, finished_run):
    for message, (prompt, options) in {
        "prompts by their first frames": ({5: "A"}, {}),
        "would begin with the block at frame 21, and the clip ends": ({0: "A", 14: "B"}, {}),
        "the prompt before it takes the same block": ({0: "A", 2: "B", 4: "C"}, {}),
        "has a mark at 9 s": ("A [9s] B", {}),
        "without marks of time": ({0: "A", 5: "B [1s] C"}, {}),
        "--frames": ("A", {"frames": 10**12 + 1}),
        "leave out num": ("A", {"num": 2}),
    }.items():
        with pytest.raises(HalationError, match=message):
            model.stream(prompt, **options)
    with pytest.raises(HalationError, match=r"trained with model\.causal can stream"):
        halation.load(finished_run).stream("A")
