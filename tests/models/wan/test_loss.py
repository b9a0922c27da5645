import pytest
import torch
from diffusers import WanPipeline
from models.wan.cases import LORA, batch_of, build_model
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from halation.data.batch import SampleShape
from halation.geometry import Size


def network_inputs(model):
    seen = []
    model.network.register_forward_pre_hook(lambda module, inputs: seen.append(inputs))
    return seen


@pytest.mark.parametrize(("frames", "share", "given"), [(3, 0, 0), (3, 1, 1), (1, 1, 0)])
def test_the_loss_is_the_error_of_diffusers_velocity_on_the_frames_not_given(wan22, frames, share, given):
    model, pipeline = build_model(wan22, image_to_video=share, caption_dropout=0), WanPipeline.from_pretrained(wan22)
    seen, (batch, clean) = network_inputs(model), batch_of(*[(frames, 4, 6)] * 3)
    output = model.training_step(batch, clean)
    noisy, sigma = seen[0][0], output["sigma"]
    assert noisy[:, :, :given].equal(clean[:, :, :given])

    target = (noisy - clean) / sigma.view(-1, 1, 1, 1, 1)
    assert (target + clean)[:, :, given:].std() == pytest.approx(1, abs=0.1)
    timesteps = 1000 * sigma[:, None].repeat(1, frames * 6)
    timesteps[:, : given * 6] = 0
    text, _ = pipeline.encode_prompt(batch["captions"], max_sequence_length=512)
    errors = (pipeline.transformer(noisy, timesteps, text).sample - target)[:, :, given:]
    torch.testing.assert_close(output["sample_losses"], errors.square().flatten(1).mean(1), rtol=1e-4, atol=0)


def test_a_samples_loss_comes_from_its_seed_and_not_from_its_neighbours(wan22):
    model = build_model(wan22, image_to_video=0.5, caption_dropout=0.5)
    grids = [(3, 2, 4), (1, 4, 4), (3, 2, 4), (2, 2, 2), (3, 2, 4), (1, 4, 4)]
    together = model.training_step(*batch_of(*grids))
    alone = [model.training_step(*batch_of(grid, first_seed=seed)) for seed, grid in enumerate(grids)]
    for key in ("sample_losses", "sigma"):
        torch.testing.assert_close(together[key], torch.cat([each[key] for each in alone]))
    assert together["work"] == sum((each["work"] for each in alone[1:]), alone[0]["work"])


def test_captions_are_dropped_in_training_alone_and_first_frames_given_at_their_rate(wan22):
    model = build_model(wan22, caption_dropout=0.6)
    seen, inputs = network_inputs(model), batch_of(*[(2, 2, 2)] * 200)
    with torch.no_grad():
        model.training_step(*inputs)
    with model.evaluating():
        model.training_step(*inputs)
    empty = [float((~text[:, 1].any(1)).float().mean()) for _, _, text in seen]  # The empty prompt is one token.
    assert empty[0] == pytest.approx(0.6, abs=0.1) and empty[1] == 0
    assert (seen[0][1][:, 0] == 0).float().mean() == pytest.approx(0.3, abs=0.1)


@pytest.mark.parametrize("mode", ["none", "full"])
@pytest.mark.parametrize("pipeline", ["wan21", "wan22"])
@pytest.mark.parametrize(
    "lora", [{}, LORA, LORA | {"targets": ["attn2.to_v"]}, LORA | {"targets": ["blocks.1.attn1.to_k"]}], ids=str
)
def test_work_is_what_pytorch_counts(request, pipeline, lora, mode):
    model = build_model(request.getfixturevalue(pipeline), lora=lora, activation_checkpointing={"mode": mode})
    inputs = batch_of((3, 8, 12), (3, 8, 12), (1, 4, 4))
    with model.evaluating():
        model.training_step(*inputs)  # The text is embedded here, and is no part of a step.
    with sdpa_kernel(SDPBackend.MATH):
        with FlopCounterMode(display=False) as forward:
            output = model.training_step(*inputs)
        with FlopCounterMode(display=False) as backward:
            output["sample_losses"].sum().backward()
    work = output["work"]
    assert (work.tokens, work.forward_flops) == (148, forward.get_total_flops())
    assert work.backward_flops + work.recomputed_flops == backward.get_total_flops()
    assert bool(work.recomputed_flops) == (mode == "full")


def test_cost_is_the_work_of_the_step(wan22):
    model = build_model(wan22)
    work = model.training_step(*batch_of((3, 2, 4)))["work"]
    cost = model.cost(SampleShape("a.mp4", Size(64, 32), 9, 16.0, "A clip", 0, False))
    assert cost == (6, work.forward_flops + work.backward_flops, 16 * 6)
