"""Sampling on the second device: what waits for it, and what lies on it while a clip is decoded."""

import pytest
import torch
from models.wan.cases import FACTS
from second_device.device import NAME
from second_device.device.memory import limited_to, memory
from second_device.device.stream import stream
from wan_pipelines import write_wan_variant

import halation
from halation.models.materialize import Placement, materialize, starting_weights
from halation.models.parking import making_room
from halation.models.wan import WanConfig
from halation.models.wan.text_encoder import TextEncoder


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its blocks outweigh the text encoder, and what the network computes for a small picture."""
    return write_wan_variant(tmp_path_factory.mktemp("wide"), "wan21-t2v-14b", heads=2, head_dim=256)


def build(folder, **keys):
    tokenizer = halation.load_tokenizer(folder, device=NAME)
    model = WanConfig(pretrained=str(folder), lora={"rank": 2}, **keys).build(FACTS, tokenizer, torch.float32)
    materialize(model, Placement(training=True), starting_weights(0))
    return model


def block_bytes(model):
    return sum(weight.nbytes for block in model.blocks for weight in block.parameters() if not weight.is_cpu)


def waits_by_steps(folder):
    model, counts = build(folder), []
    for steps in (1, 2, 6):  # The first embeds the prompts.
        stream.waits.clear()
        stream.step = steps
        model.generate("text_to_image", "A cat", num_steps=steps)
        counts.append(len(stream.waits))
    stream.step = None
    return counts


def test_no_step_of_unipc_waits_for_the_device(second, wan_variant):
    first, few, many = second(waits_by_steps, wan_variant("wan22-t2v-a14b"))
    assert first > few == many


def bytes_around_parking(folder):
    """Return what is held before, while and after the student makes room, and its blocks' bytes."""
    config = WanConfig(pretrained=str(folder), lora={"rank": 2}, causal={"frames_per_block": 1})
    student = config.build(FACTS, halation.load_tokenizer(folder, device=NAME), torch.float32)
    for model in (student, *student.scorers(None, None)):
        materialize(model, Placement(training=True), starting_weights(0))
    before = memory.allocated
    with limited_to(before), making_room(student, 2**40):
        during = memory.allocated
    return before, during, memory.allocated, block_bytes(student)


def test_a_base_that_several_roles_share_is_parked_for_all_and_comes_back_as_one(second, wide):
    before, during, after, blocks = second(bytes_around_parking, wide)
    assert before - during >= blocks and after == before


def decode_in_too_little_room(folder):
    model = build(folder, offload={"blocks": 1}, quantize="int8")
    options = {"size": (192, 192), "frames": 5, "num_steps": 1, "cfg_scale": 1}
    model.tokenizer.memory_budget = 1
    expected = model.generate("text_to_video", "A cat", **options).pixels.cpu()
    latents = torch.zeros(1, 4, 2, 24, 24, device=NAME)
    memory.peak = memory.allocated
    with torch.no_grad():
        model.decode(latents)
        with limited_to(memory.peak - block_bytes(model) // 2):
            with pytest.raises(torch.OutOfMemoryError):
                model.decode(latents)
            made = [model.generate("text_to_video", "A cat", **options).pixels.cpu() for _ in range(2)]
    return [each.equal(expected) for each in made]


def test_a_clip_is_decoded_where_the_decoder_does_not_fit_beside_the_blocks(second, wide):
    assert second(decode_in_too_little_room, wide) == [True, True]


def weights_after_a_failure(folder):
    def fill_the_device():
        held = []
        while True:
            held.append(torch.empty(2**16, device=NAME))

    model = build(folder)
    before = {name: value.cpu() for name, value in model.state_dict().items()}
    with limited_to(memory.allocated), pytest.raises(torch.OutOfMemoryError), making_room(model, 1):
        fill_the_device()
    return all(value.device.type == NAME and value.cpu().equal(before[n]) for n, value in model.state_dict().items())


def test_the_weights_come_back_after_the_room_has_run_out(second, wide):
    assert second(weights_after_a_failure, wide)


def blocks_beside_the_text_encoder(config, run):
    model = halation.load(halation.train(config, [f"job.path_local={run}", "trainer.max_iter=0"]))
    held, load, whole = [], TextEncoder._load, block_bytes(model.denoiser)
    TextEncoder._load = lambda self: (held.append(block_bytes(model.denoiser)), load(self))[1]
    try:
        model.samples("A cat")
        with limited_to(memory.allocated):
            model.samples("A dog", negative_prompt="Blur")
            model.samples("A cat")
    finally:
        TextEncoder._load = load
    return held, whole, block_bytes(model.denoiser)


def test_a_loaded_model_makes_room_for_the_text_encoder_only_when_it_must(second, config_of, wide, run):
    config = config_of("wan21_lora")
    config["model"] = config["model"] | {"pretrained": str(wide)}
    held, whole, after = second(blocks_beside_the_text_encoder, config, run)
    assert held == [whole, 0] and after == whole
