"""`halation.load`, against the files that `halation sample` writes."""

import numpy as np
import pytest
import torch
from builders import contents, invoke

import halation
from halation import HalationError
from halation.jobs.sample import sample_run


@pytest.fixture(scope="module")
def text_run(mot_config_path, tmp_path_factory):
    options = [f"job.path_local={tmp_path_factory.mktemp('text')}", "trainer.max_iter=2", "optimizer.lr=0.1"]
    return halation.train(mot_config_path, options)


def test_classes_give_the_pictures_of_the_command(finished_run, tmp_path):
    invoke("sample", finished_run, "--out", tmp_path, "--class-ids", "2,0", "--num", 2, "--num-steps", 2, "--seed", 5)
    made = halation.load(str(finished_run), "cpu").generate(class_ids=[2, 0], num=2, num_steps=2, seed=5)
    written = [halation.read_clip(tmp_path / f"{name}.png") for name in ("2_0", "2_1", "0_0", "0_1")]
    assert made.dtype == np.uint8 and np.array_equal(made, written)


def test_a_step_and_the_live_weights_can_be_chosen(finished_run, train):
    earlier = halation.load(train("trainer.max_iter=9")).denoiser.state_dict()
    chosen, live = (halation.load(finished_run, ema=ema, step=9) for ema in (True, False))
    assert chosen.step == 9 and halation.load(finished_run).step == 12
    torch.testing.assert_close(chosen.denoiser.state_dict(), earlier, rtol=0, atol=0)
    assert not torch.equal(live.denoiser.network.patch_out.bias, chosen.denoiser.network.patch_out.bias)
    with pytest.raises(HalationError, match="has no step 7; it keeps 6, 9, 12"):
        halation.load(finished_run, step=7)


def test_each_of_several_prompts_gives_the_sample_that_it_gives_alone(text_run, tmp_path):
    prompts, model = ["A cat", "A dog, running"], halation.load(text_run)
    options = [word for prompt in prompts for word in ("--prompt", prompt)]
    invoke("sample", text_run, "--out", tmp_path, *options, "--frames", 1, "--size", "16x32", "--num-steps", 2)
    alone = np.concatenate([model.generate(prompt=each, frames=1, size=(16, 32), num_steps=2) for each in prompts])
    assert np.array_equal(alone, [halation.read_clip(tmp_path / f"{place}_0.png") for place in (0, 1)])
    assert (alone[0] != alone[1]).any()
    assert model.generate(prompts, frames=5, size="32x16", num=2, num_steps=1).shape == (4, 5, 16, 32, 3)


def test_sampling_again_keeps_the_earlier_files_and_says_where(finished_run, tmp_path, caplog):
    versions = []
    for seed in range(3):
        invoke(
            "sample", finished_run, "--out", tmp_path, "--class-ids", 0, "--num", 1, "--num-steps", 1, "--seed", seed
        )
        versions.append((tmp_path / "0_0.png").read_bytes())
    names = ["previous/0_0.1.png", "previous/0_0.2.png", "0_0.png"]
    assert contents(tmp_path) == {tmp_path / name: content for name, content in zip(names, versions, strict=True)}
    assert len(set(versions)) == 3 and caplog.text.count(str(tmp_path / "previous")) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 2}, "steps is not an option of sampling; did you mean num_steps"),
        ({"prompt": "A cat"}, "takes --class-ids, and none of --prompt"),
        ({"class_ids": []}, "--class-ids takes numbers"),
        ({"class_ids": 3}, "class id 3 is out of range"),
        ({"num": 0}, "--num must be 1 or more"),
        ({"negative_prompt": "Blur", "last_frame": "a.png"}, "none of --negative-prompt, --last-frame"),
        ({"lora_strength": 0.5}, "leave out --lora-strength"),
    ],
)
def test_a_wrong_option_is_named(finished_run, options, message):
    with pytest.raises(HalationError, match=message):
        halation.load(finished_run).generate(**options)


def test_a_model_of_classes_takes_either_solver(finished_run):
    model = halation.load(finished_run)
    default, euler, unipc = (
        next(model.samples(class_ids=0, num=1, num_steps=3, solver=each))[1].pixels for each in (None, "euler", "unipc")
    )
    assert default.equal(euler) and not default.equal(unipc)


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--fps", 1e12, "from 0.001 to 1,000"),
        ("--fps", 1e-9, "from 0.001 to 1,000"),
        ("--fps", float("nan"), "above 0"),
        ("--num", 10**9, "at most 100,000"),
        ("--num-steps", 10**10, "from 1 to 10,000"),
        ("--frames", 4000001, "from 1 to 10,001"),
        ("--size", "99968x32", "from 1 to 8,192"),
        ("--cfg-scale", 1e30, "from -1,000 to 1,000"),
        ("--solver", "heun", "euler or unipc"),
    ],
)
def test_a_value_beyond_its_limit_is_refused_before_anything_loads(text_run, tmp_path, option, value, message):
    """Loading would begin with the tokenizer, which is not there. `test_limits.py` has the command line."""
    with pytest.raises(HalationError, match=message) as refusal:
        options = {option[2:].replace("-", "_"): value}
        sample_run(text_run, tmp_path, True, str(tmp_path / "gone"), None, None, prompt="a", **options)
    assert option in str(refusal.value)
