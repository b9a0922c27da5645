"""Against diffusers' Cosmos3 and transformers' Qwen3-MoE."""

import pytest
import torch
from builders import flow_matching
from diffusers import AutoencoderKLWan, Cosmos3OmniPipeline, Cosmos3OmniTransformer, UniPCMultistepScheduler
from models.mot.cases import FACTS, MOE, SHAPES, inputs, network_calls, randomise, step, write_text_tokenizer
from models.mot.pipelines import EvenSteps
from mot_oracle import as_diffusers, diffusers_layout, diffusers_velocities
from oracles import relative_error
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock, load_balancing_loss_func

from halation.geometry import Size
from halation.models.mot import MoTConfig, MoTModel
from halation.models.mot.mlp import balance_loss
from halation.models.mot.passes import BlockPasses
from halation.models.mot.text import PretrainedTokenizer, Prompt
from halation.models.tasks import TASKS
from halation.models.tokens import unpatchify


@pytest.mark.parametrize("task", [task for task in MoTModel.tasks[1:] if TASKS[task].has_video])
def test_a_pack_matches_diffusers_one_sample_at_a_time(build, task):
    """Positions, velocities, losses and gradients, with all four modalities."""
    model = build(tasks={task: 1}, embodiment=8, caption_dropout=0, head_dim=128 if task == "policy" else 16)
    theirs, calls = as_diffusers(model.network), network_calls(model)
    names = ["picture", "all", "robot"] + (["song"] if TASKS[task].actions == "none" else [])
    batch, latents = inputs(*names)
    output, gradients = step(model, batch, latents)
    (pack, noisy, sigma, _), prediction = calls[0]

    for index, (name, clip) in enumerate(zip(names, latents, strict=True)):

        def own(packed, index=index, clip=clip):
            rows = {key: value[pack.gen.samples[pack.rows[key]] == index] for key, value in packed.items()}
            rows |= {"vision": unpatchify(rows["vision"], clip.shape, 2)[0], "sound": rows["sound"].T}
            return {key: value for key, value in rows.items() if value.numel()}

        shape, kind, values, ours = SHAPES[name], TASKS[task], own(noisy), own(prediction.velocities)
        given = 0 if shape.frames == 1 else {"none": 0, "first": 1, "all": clip.shape[1]}[kind.given_frames]
        assert ("action" in values, "sound" in values) == (
            bool(shape.action_steps) and kind.actions != "none",
            shape.has_sound,
        )
        others = (values.get("sound"), values.get("action"), FACTS.action_fps, kind.actions == "given")
        layout = diffusers_layout(theirs, [256, *shape.caption.encode(), 257], clip, shape.fps, given, *others)
        positions = torch.cat([run.positions[run.samples == index] for run in (pack.und, pack.gen)])
        assert torch.equal(positions.T, layout["position_ids"])
        assert torch.equal(values["vision"][:, :given], clip[:, :given])

        velocities = diffusers_velocities(theirs, layout, values, sigma[index], embodiment=8)
        terms = [("vision", (slice(None), slice(given, None)), clip, 1)] if given < clip.shape[1] else []
        terms += [("sound", ..., own(pack.values)["sound"], 1)] if shape.has_sound else []
        if "action" in values and kind.actions == "generated":
            scaled = (batch["actions"][index] - torch.tensor(FACTS.action_mean)) / torch.tensor(FACTS.action_std)
            terms.append(("action", (slice(None), slice(3)), scaled, 10))
            assert not values["action"][:, 3:].any()
        loss = 0
        for key, part, clean, weight in terms:
            assert relative_error(ours[key][part].detach(), velocities[key][part].detach()) < 1e-4
            target = (values[key][part] - clean[part]) / sigma[index]  # noise - clean
            loss += weight * (velocities[key][part] - target).square().mean()
        assert output["sample_losses"][index].item() == pytest.approx(loss.item(), rel=1e-4)
        loss.backward()

    for name, value in theirs.named_parameters():
        ours = gradients.get(name.replace("layers.", "blocks."), torch.zeros_like(value))
        expected = torch.zeros_like(value) if value.grad is None else value.grad
        assert (ours - expected).norm() <= 1e-4 * expected.norm(), name


@torch.no_grad()
def test_text_logits_and_their_loss_match_diffusers(build):
    model = build(predict_text_tokens=True).eval()
    theirs, calls, hidden = as_diffusers(model.network), network_calls(model), []
    batch, latents = inputs("picture")
    output = flow_matching(model, batch, latents)
    theirs.norm.register_forward_hook(lambda module, arguments, result: hidden.append(result))
    ids = torch.tensor([256, *"a café".encode(), 257])
    diffusers_velocities(theirs, diffusers_layout(theirs, ids, latents[0], 0, 0), {"vision": latents[0]}, torch.ones(1))
    logits = theirs.lm_head(hidden[0])
    assert relative_error(calls[0][1].logits, logits) < 1e-4
    torch.testing.assert_close(
        output["metrics"]["loss_text"][0], torch.nn.functional.cross_entropy(logits[:-1], ids[1:])
    )
    torch.testing.assert_close(
        output["sample_losses"], output["metrics"]["loss_text"] + output["metrics"]["loss_vision"]
    )


def test_the_experts_and_their_balance_match_transformers(build):
    ours = build(**MOE).network.blocks[0].mlp_moe_gen
    sizes = {key: MOE[key] for key in ("num_experts", "num_experts_per_tok", "moe_intermediate_size")}
    config = Qwen3MoeConfig(hidden_size=32, norm_topk_prob=True, experts_implementation="eager", **sizes)
    theirs = Qwen3MoeSparseMoeBlock(config)
    theirs.load_state_dict(ours.state_dict())
    for tokens in (2, 50):  # Two tokens leave some experts idle.
        x = torch.randn(tokens, 32, generator=torch.Generator().manual_seed(0))
        (result, routing), expected = ours(x, BlockPasses()), theirs(x[None])[0]
        balances = (
            balance_loss(routing.sum(0, keepdim=True), torch.tensor([tokens]))[0],
            load_balancing_loss_func((x @ theirs.gate.weight.T,), 6, 2),
        )
        assert relative_error(result.detach(), expected.detach()) < 1e-5
        torch.testing.assert_close(*balances)
        for y, balance in zip((result, expected), balances, strict=True):
            (y.square().mean() + balance).backward()
        torch.testing.assert_close(*({k: v.grad for k, v in each.named_parameters()} for each in (ours, theirs)))


def test_nano_has_the_parameters_of_diffusers_default(tokenizer):
    model = MoTModel(MoTConfig(preset="Nano", sound={"enabled": True}), FACTS, tokenizer, torch.float32)
    with torch.device("meta"):
        extras = {"action_gen": True, "action_dim": 32, "sound_gen": True, "sound_dim": 64}
        theirs = Cosmos3OmniTransformer(vocab_size=258, patch_latent_dim=16, **extras)
    ours = {name.replace("blocks.", "layers."): value.shape for name, value in model.network.state_dict().items()}
    assert ours == {name: value.shape for name, value in theirs.state_dict().items()}
    assert list(model.shape.rope_axes_dim) == theirs.config.rope_axes_dim
    assert (model.shape.rope_theta, model.shape.rms_norm_eps) == (theirs.config.rope_theta, theirs.config.rms_norm_eps)
    assert all(value.is_meta for value in model.parameters()) and not list(model.buffers())


@pytest.fixture
def pair(build, tokenizer_path, tmp_path):
    text_tokenizer = write_text_tokenizer(tmp_path)
    model, vae = build(text_tokenizer=str(tmp_path), sound={}), AutoencoderKLWan.from_pretrained(tokenizer_path)
    parts = (as_diffusers(randomise(model).network), text_tokenizer, vae, EvenSteps(shift=3.0))
    return model, Cosmos3OmniPipeline(*parts, enable_safety_checker=False)


@pytest.mark.parametrize("caption", ["A dog runs.", "A dog runs", "", "Wait... ", "Ça va?", "..."])
def test_prompts_are_the_pipelines(pair, tmp_path, caption):
    ours, pipeline = PretrainedTokenizer(str(tmp_path)), pair[1]
    for frames, fps, mode in ((1, 24.0, None), (17, 7.5, None), (17, 7.5, "policy"), (301, 4, "policy")):
        expected = pipeline.tokenize_prompt(caption, num_frames=frames, height=48, width=80, fps=fps, action_mode=mode)
        prompts = (Prompt(each, Size(80, 48), frames, fps, bool(mode)) for each in (caption, None))
        assert tuple(list(ours.encode(prompt)) for prompt in prompts) == expected
        _, negative = pipeline.tokenize_prompt("a", caption, frames, 48, 80, fps, action_mode=mode)
        assert list(ours.encode(Prompt(caption, Size(80, 48), frames, fps, bool(mode), is_negative=True))) == negative


@pytest.mark.parametrize(("solver", "negative"), [("euler", None), ("unipc", "A cat.")])
def test_guided_sampling_gives_the_pipelines_video(pair, solver, negative):
    model, pipeline = pair
    if solver == "unipc":
        flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
        pipeline.scheduler = UniPCMultistepScheduler(**flow, flow_shift=3.0)
    calls, sampler = network_calls(model), {"num_steps": 3, "cfg_scale": 2.5, "solver": solver}
    ours = model.generate(
        "text_to_video", "a dog", size=Size(24, 16), frames=9, fps=10, negative_prompt=negative, **sampler
    )
    noise = unpatchify(calls[0][0][1]["vision"].chunk(2)[0], (4, 3, 2, 3), 2)
    options = {"num_frames": 9, "height": 16, "width": 24, "fps": 10, "num_inference_steps": 3, "guidance_scale": 2.5}
    theirs = pipeline("a dog", negative, latents=noise, output_type="pt", **options).video
    assert relative_error(ours.pixels, 2 * theirs.transpose(0, 1) - 1) < 1e-4
