import math

import pytest
import torch
from builders import filled
from causal_oracle import dense_teacher_forced, frame_mask
from diffusers import WanPipeline
from models.causal.gaussian import distil_a_gaussian
from models.wan.cases import FACTS, LORA, batch_of
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import halation
from halation.data.shots import TRANSITION, cue_of, parse_shots, texts_of
from halation.models.wan import WanConfig
from halation.objectives.dmd import DMD
from halation.objectives.teacher_forcing import TeacherForcing

CAUSAL = {"frames_per_block": 2, "window_frames": 5, "sink_frames": 1}


def built(kind, folder, arguments=(), **keys):
    config = WanConfig(pretrained=str(folder), causal=CAUSAL, caption_dropout=0, shift=5, **keys)
    config = config.distilled() if kind is DMD else config
    objective = kind(config.build(FACTS, halation.load_tokenizer(folder), torch.float32), **dict(arguments))
    for model in objective.models.values():
        filled(model)
    return objective


def clips_of_three_blocks(*captions):
    batch, latents = batch_of(*[(6, 4, 6)] * len(captions))
    return batch | {"captions": list(captions), "fps": [16.0] * len(captions)}, latents


def calls_of(model):
    seen = []
    model.network.register_forward_hook(
        lambda _, x, named, y: seen.append((*x, named["call"], y.sample)), with_kwargs=True
    )
    return seen


@pytest.mark.parametrize("given", [0, 1])
def test_the_loss_is_longlives_with_a_caption_for_each_shot(wan_variant, given):
    folder = wan_variant("wan22-ti2v-5b")
    objective, pipeline = built(TeacherForcing, folder, image_to_video=given), WanPipeline.from_pretrained(folder)
    model, (batch, clean) = objective.models["model"], clips_of_three_blocks("A cat [cut 0.4s] A dog", "A hen")
    seen, losses = calls_of(model), objective.loss("model", batch, clean)["sample_losses"]
    ((noisy, timesteps, *_),) = seen
    sigma = timesteps / 1000
    shares = 1000 * sigma[:, 1::2] / (5 - 4 * sigma[:, 1::2])
    assert len(shares.unique()) == 6 and (shares - shares.round()).abs().max() < 1e-2
    assert sigma[:, 2::2].equal(sigma[:, 3::2]) and sigma[:, 0].equal(sigma[:, 1] * (1 - given))
    assert noisy[:, :, 0].equal(clean[:, :, 0]) == given
    prompts = ["A cat", TRANSITION + "A dog", "A dog", *["A hen"] * 3]
    text = pipeline.encode_prompt(prompts, do_classifier_free_guidance=False, max_sequence_length=512)[0]
    velocity = dense_teacher_forced(
        pipeline.transformer, noisy, clean, timesteps, text.unflatten(0, (2, 3)), frame_mask(6, 2, 5, 1)
    )
    errors = (velocity - (noisy - clean) / sigma[:, None, :, None, None]).square().mean((1, 3, 4))
    weights = ((-2 * (sigma - 0.5) ** 2).exp() - math.exp(-0.5)) / 0.18950
    torch.testing.assert_close(losses, (errors * weights)[:, given:].mean(1), rtol=1e-4, atol=0)


def test_context_noise_is_light_and_is_not_the_targets_noise(wan_variant):
    objective = built(TeacherForcing, wan_variant("wan21-t2v-14b"), {"context_noise": 0.1})
    seen, (batch, clean) = calls_of(objective.models["model"]), clips_of_three_blocks("A", "B")
    objective.loss("model", batch, clean * 0)
    ((noisy, *_, call, _),) = seen
    assert 0.01 < call.clean.std() < 0.1
    assert torch.cosine_similarity(call.clean.flatten(), noisy.flatten(), 0).abs() < 0.1


@pytest.mark.parametrize("sees", ["teacher_forced", "causal", "bidirectional"])
def test_the_students_gradient_is_the_scaled_difference_of_the_two_scores(wan_variant, sees):
    folder = wan_variant("wan21-t2v-14b")
    objective, pipeline = (
        built(DMD, folder, {"attention": sees, "negative_prompt": "No"}),
        WanPipeline.from_pretrained(folder),
    )
    objective.models["critic"].network.proj_out.bias.data += 0.3
    student, critic = calls_of(objective.models["model"]), calls_of(objective.models["critic"])
    objective.take_turn(14)  # the student's third update
    loss = objective.loss("model", *clips_of_three_blocks("A cat"))["sample_losses"].sum()
    assert [round(float(call[1].max())) for call in student] == [999, 937, 833, 0] * 2 + [999, 937, 833]
    exits = [call for call in student if call[-1].requires_grad]
    assert [round(float(call[1].max())) for call in exits] == [833] * 3
    made = torch.cat([x - 0.83322 * velocity for x, *_, velocity in exits], 2).detach()
    ((noisy, timesteps, *_, fake),) = critic
    sigma, seen = timesteps[0, 0] / 1000, frame_mask(6, 2, 5, 1)
    assert 0.02 <= sigma <= 0.98 and len(timesteps.unique()) == 1
    if sees != "teacher_forced":
        seen = torch.block_diag(*[seen[:6, :6] | (sees == "bidirectional")] * 2)
    cond, against = (
        dense_teacher_forced(pipeline.transformer, noisy, made, timesteps, text, seen)
        for text in pipeline.encode_prompt("A cat", "No", max_sequence_length=512)
    )
    real, fake = noisy - sigma * (cond + 3 * (cond - against)), noisy - sigma * fake
    expected = torch.cat(
        [(f - r) / (y - r).abs().mean() for y, r, f in zip(*(x.split(2, 2) for x in (made, real, fake)), strict=True)],
        2,
    )
    found = torch.cat(torch.autograd.grad(loss, [call[-1] for call in exits]), 2) / -0.83322
    torch.testing.assert_close(found * made.numel(), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("renoise", [False, True])
def test_distillation_reaches_the_mean_and_the_variance_of_a_teacher_known_in_closed_form(renoise):
    made = distil_a_gaussian(mean=1.5, std=0.5, renoise=renoise)
    assert (made.mean(), made.var()) == (pytest.approx(1.5, abs=0.05), pytest.approx(0.25, rel=0.1))


@pytest.mark.parametrize("keys", [{}, {"quantize": "int8", "offload": {"blocks": 1}}], ids=str)
def test_under_lora_the_three_roles_hold_one_base(wan_variant, keys):
    objective = built(DMD, wan_variant("wan21-t2v-14b"), lora=LORA, **keys)
    student, *others = (dict([*x.named_parameters(), *x.named_buffers()]) for x in objective.models.values())
    for other in others:
        own = {name for name, value in other.items() if value.data_ptr() != student[name].data_ptr()}
        assert own == {name for name in student if "lora_" in name}
        torch.testing.assert_close(other, student, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "variant", "keys"),
    [
        (TeacherForcing, "wan21-t2v-14b", {}),
        (TeacherForcing, "wan21-t2v-14b", {"activation_checkpointing": {"mode": "full"}}),
        (TeacherForcing, "wan21-i2v-480p", {"lora": LORA, "activation_checkpointing": {"mode": "full"}}),
        (TeacherForcing, "wan21-t2v-14b", {"lora": LORA, "chunk_tokens": 10}),
        (DMD, "wan21-t2v-14b", {}),
        (DMD, "wan21-i2v-480p", {"lora": LORA, "activation_checkpointing": {"mode": "full"}}),
    ],
    ids=str,
)
def test_the_work_is_what_pytorch_counts(wan_variant, kind, variant, keys):
    objective, inputs = built(kind, wan_variant(variant), **keys), clips_of_three_blocks("A [0.9s] B", "C")
    objective.take_turn(9)
    for role in objective.roles(10):
        with objective.evaluating():
            objective.loss(role, *inputs)  # The text is embedded here, and is no part of a step.
        with sdpa_kernel(SDPBackend.MATH):
            with FlopCounterMode(display=False) as forward:
                output = objective.loss(role, *inputs)
            with FlopCounterMode(display=False) as backward:
                output["sample_losses"].sum().backward()
        assert output["work"].forward_flops == forward.get_total_flops()
        assert output["work"].backward_flops + output["work"].recomputed_flops == backward.get_total_flops()


@pytest.mark.parametrize(
    "keys",
    [{"chunk_tokens": 10}, {"offload": {"blocks": 2, "activations": True}}]
    + [{"activation_checkpointing": {"mode": mode}} for mode in ("selective", "attention")],
    ids=str,
)
@pytest.mark.parametrize("kind", [TeacherForcing, DMD])
def test_saving_memory_changes_no_gradient(wan_variant, kind, keys):
    def gradients(**keys):
        objective = built(kind, wan_variant("wan21-t2v-14b"), lora=LORA, **keys)
        objective.loss("model", *clips_of_three_blocks("A [0.9s] B", "C"))["sample_losses"].sum().backward()
        return {name: x.grad for name, x in objective.models["model"].named_parameters() if x.requires_grad}

    torch.testing.assert_close(gradients(**keys), gradients(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("caption", "start", "expected"),
    [
        ("A [blue] cat [2 cats]", 0, ["A [blue] cat [2 cats]"] * 3),
        ("A\n[ 0,5 S ] B", 0, ["A", "B", "B"]),
        ("TOK, [0s] A [Cut: .9 sec] B", 0, ["TOK, A", "TOK, A", TRANSITION + "TOK, B"]),
        ("A [cut 0.2s] B [0.3s] C", 0, ["A", TRANSITION + "C", "C"]),
        ("A [cut 2s] B [cut at 3s] C", 2, ["B", "B", TRANSITION + "C"]),
    ],
)
def test_each_block_takes_the_shot_at_its_middle(caption, start, expected):
    shots = parse_shots("a clip", caption)
    assert [cue_of(shots, block, 2, 16, start).text for block in range(3)] == expected
    assert set(expected) <= set(texts_of(shots))
