"""A robot's state, padded chunks and actions alone, within one step of the network."""

import numpy as np
import pytest
import torch
from builders import flow_matching
from models.mot.cases import MOE, assert_same_step, network_calls, step
from robots import STATE
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.flop_counter import FlopCounterMode

from halation.data.batch import ROBOT_STATE, SampleShape, stand_in_batch
from halation.data.facts import gather_facts
from halation.data.framing import Chunking, Framing
from halation.data.opening import open_dataset
from halation.data.readers import RobotConfig
from halation.data.samples import View
from halation.geometry import Size
from halation.models.mot.attention import Heads, PackLayout, attend
from halation.objectives import FlowMatching
from halation.parallel.sequence import SequenceGroup

CPU = torch.device("cpu")
ALONE, MIXED = {"actions_only": 1}, {"actions_only": 2, "policy": 1, "forward_dynamics": 1, "text_to_video": 1}
WINDOWS = [0, 1, 2, 6, 9, 5, 8, 3]  # of 10 steps, with chunks of 8


@pytest.fixture(scope="module")
def dataset(arm):
    robot = RobotConfig(cameras=["top", "wrist"], state=[STATE], relative=["action.x"])
    return open_dataset(arm, Framing((Size(16, 16),), 13, chunking=Chunking(history=5)), robot=robot)


@pytest.fixture
def policy(build, dataset):
    """Its state of 16 features takes two rows."""
    facts = gather_facts(dataset, [0, 1, 2])
    return lambda tasks, **keys: build(facts, tasks=tasks, action_dim=10, sound={}, **keys)


def inputs(dataset, places=range(8)):
    sample, batch = dataset.samples[0], stand_in_batch(list(places), CPU, 10.0)
    batch["captions"] = [["Push", "Pull it"][place % 3 == 2] for place in places]
    batch["actions"] = [torch.tensor(sample.read_actions(View(WINDOWS[place]))) for place in places]
    batch["extras"] = {ROBOT_STATE: [torch.tensor(sample.read_state(View(WINDOWS[place]))) for place in places]}
    return batch, [torch.randn(4, 4, 2, 4, generator=torch.Generator().manual_seed(place)) for place in places]


def test_attention_is_that_of_a_dense_mask():
    und_lengths, gen_lengths, texts, observed = [3, 0, 2, 0], [5, 5, 4, 6], [0, 0, 2, 2], [2, 2, 0, 3]
    random = torch.Generator().manual_seed(0)
    und, gen = (Heads(*(torch.randn(n, heads, 8, generator=random) for heads in (2, 2, 4))) for n in (5, 20))
    owners, sample = torch.tensor([0, 0, 0, 2, 2]), torch.arange(4).repeat_interleave(torch.tensor(gen_lengths))
    is_seen = torch.cat([torch.arange(n) < seen for n, seen in zip(gen_lengths, observed, strict=True)])
    of_gen = (sample[:, None] == sample) & (is_seen | ~is_seen[:, None])
    mask = torch.cat([torch.tensor(texts)[sample, None] == owners, of_gen], 1)
    query, key, value = (x.transpose(0, 1) for x in (gen.query, *map(torch.cat, zip(und[:2], gen[:2], strict=True))))
    expected = scaled_dot_product_attention(query, key, value, mask, enable_gqa=True).transpose(0, 1).flatten(1)
    layout = PackLayout(und_lengths, gen_lengths, SequenceGroup(), CPU, texts, observed)
    torch.testing.assert_close(attend(und, gen, layout)[1], expected)
    assert layout.gen_pairs == mask.sum()


@pytest.mark.parametrize("keys", [{}, MOE | {"predict_text_tokens": True}], ids=["dense", "moe"])
@pytest.mark.parametrize("tasks", [ALONE, MIXED], ids=["alone", "mixed"])
def test_a_pack_gives_the_losses_and_gradients_of_its_samples_alone(policy, dataset, tasks, keys):
    model = policy(tasks, **keys)
    alone = [step(model, *inputs(dataset, [place])) for place in range(8)]
    gradients = {name: sum(each[name] for _, each in alone) for name in alone[0][1]}
    expected = {"sample_losses": torch.cat([output["sample_losses"] for output, _ in alone])}
    assert_same_step(together := step(model, *inputs(dataset)), (expected, gradients))
    texts = [output["und_token_length"] for output, _ in alone]
    assert together[0]["und_token_length"] == (sum(texts) if keys else sum(set(texts)))


@pytest.mark.parametrize("keys", [{}, {"freeze_und": True}], ids=str)
@pytest.mark.parametrize("tasks", [ALONE, MIXED], ids=["alone", "mixed"])
def test_the_flops_are_those_that_pytorch_counts(policy, dataset, tasks, keys):
    model = policy(tasks, **keys)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        work = step(model, *inputs(dataset))[0]["work"]
    assert work.forward_flops + work.backward_flops == counter.get_total_flops()
    assert work.tokens <= 8 * model.cost(SampleShape("one", Size(32, 16), 13, 10.0, "Pull it", 8, False)).tokens


@pytest.mark.parametrize("tasks", [ALONE, {"policy": 1}], ids=["alone", "joint"])
def test_what_lies_past_the_end_is_noised_but_does_not_count(policy, dataset, tasks):
    model, (batch, latents) = policy(tasks), inputs(dataset, [3])  # Four actions are left, and three more frames.
    objective = FlowMatching(model)
    noised = objective.add_noise(model, batch, latents, model.rng(batch, latents))
    is_noisy = {name: (noised.noisy[name] != x).any(1).tolist() for name, x in noised.inputs.clean.items()}
    future = 4 * ("policy" in tasks)
    assert is_noisy == {"vision": [False] * 4 + [True] * future, "action": [False] * 2 + [True] * 8}
    prediction = model.predict(noised.inputs, noised.noisy, noised.sigma)
    loss = objective.regress(noised, prediction, noised.velocity)["sample_losses"]
    gradients = torch.autograd.grad(loss, list(prediction.velocity.values()))
    counts = [gradient.any(1).tolist() for gradient in gradients]
    assert counts == [[False] * 4 + ([True] * 2 + [False] * 2)[:future], [False] * 2 + [True] * 4 + [False] * 4]


@pytest.mark.parametrize("task", ["text_to_video", "image_to_video", "forward_dynamics"])
def test_no_task_learns_the_frozen_frames_after_an_episode(policy, dataset, task):
    model, (batch, latents) = policy({task: 1}), inputs(dataset, [3])
    assert model.prepare(batch, latents, model.rng(batch, latents)).counted["vision"].any(1).tolist()[4:] == [
        1,
        1,
        0,
        0,
    ]


def test_actions_alone_see_the_state_and_the_history_but_no_later_frame(policy, dataset):
    model = policy(ALONE).eval()

    def loss(change):
        batch, latents = inputs(dataset, [5])
        change(batch["extras"][ROBOT_STATE][0], latents[0])
        return flow_matching(model, batch, latents)["sample_losses"].item()

    plain = loss(lambda state, latents: None)
    assert loss(lambda state, latents: latents[:, 2:].zero_()) == plain
    for change in (lambda x, _: x[0, 2].add_(1), lambda x, _: x[:, 1].add_(0.1), lambda _, x: x[:, 0, :, 2:].zero_()):
        assert loss(change) != pytest.approx(plain, rel=1e-5)


@pytest.mark.parametrize("cfg_scale", [1, 2])
def test_the_observation_is_computed_once_and_gives_the_velocities_of_training(policy, dataset, cfg_scale):
    model, state = policy(MIXED), torch.tensor(dataset.samples[0].read_state(View(1)))
    pixels, calls = torch.rand(3, 5, 16, 32, generator=torch.Generator().manual_seed(0)), network_calls(model)
    model.decode = None
    made = model.generate("actions_only", "Push", pixels=pixels, state=state, num_steps=3, cfg_scale=cfg_scale)
    assert made.pixels is None and made.actions.shape == (8, 3)
    copies = 1 + (cfg_scale != 1)
    assert [len(arguments[0].gen.samples) for arguments, _ in calls] == [6 * copies] + [8 * copies] * 3
    (_, values, sigma, _), cached = calls[2]

    batch, latents = inputs(dataset, [1])[0], model.tokenizer.encode(pixels[None])
    model.config = model.config.model_copy(update={"tasks": ALONE})
    whole = model.eval().prepare(batch, latents, model.rng(batch, latents))
    noisy = whole.clean | {"action": torch.cat([whole.clean["action"][:2], values["action"][:8]])}
    expected = model.predict(whole, noisy, sigma[:1]).velocity["action"][2:]
    torch.testing.assert_close(cached.velocities["action"][:8], expected, atol=1e-4, rtol=1e-4)


def test_joint_tasks_start_from_the_whole_history(policy, dataset):
    model, state = policy(MIXED), torch.tensor(dataset.samples[0].read_state(View(5)))
    pixels, calls = torch.rand(3, 5, 16, 32, generator=torch.Generator().manual_seed(0)), network_calls(model)
    made = model.generate("policy", "Push", pixels=pixels, state=state, num_steps=2, cfg_scale=1)
    assert made.pixels.shape == (3, 13, 16, 32) and made.actions.shape == (8, 3)
    pack = calls[0][0][0]
    assert pack.loss_mask["vision"].any(1).tolist() == [False] * 4 + [True] * 4
    # The state stands at the present frame, and each action at the time at which it ends.
    times = (pack.gen.positions[:, 0] - pack.gen.positions[0, 0]) / 6 * 10
    np.testing.assert_allclose(times, [0, 0, 4, 4, 8, 8, 12, 12, 4, 4, *range(5, 13)], atol=0.01)
