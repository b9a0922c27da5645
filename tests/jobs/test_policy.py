"""A robot's policy from files to actions."""

import json
import shutil

import numpy as np
import pytest
import torch
from builders import assert_close_losses, assert_same_run, invoke, metric
from media.samples import write_video
from ranks import run_on_ranks
from robots import POLICY, STATE, action, observation, write_arm

import halation
from halation import HalationError, read_clip
from halation.callbacks import Callback
from halation.data.samples import View
from halation.evaluate import open_run
from halation.media import write_png

JOINT = ["model.tasks={actions_only: 1, policy: 1, forward_dynamics: 1}", "data.frames=9", "data.robot.history=5"]


@pytest.fixture(scope="module")
def joint_run(train_arm):
    return train_arm(*JOINT)


@pytest.fixture(scope="module")
def policy(policy_run):
    return halation.load(policy_run).policy()


def stacked(frames):
    return {key: np.stack([observation(k)[key] for k in frames]) for key in ("top", "wrist", STATE)}


def test_a_resume_is_exact_and_neither_packing_nor_a_cache_changes_a_loss(train_arm, policy_run, joint_run, tmp_path):
    assert_same_run(train_arm("data.num_workers=1", run=train_arm("trainer.max_iter=2")), policy_run)
    for keys, expected in (([], policy_run), (JOINT, joint_run)):
        cached = train_arm(*keys, f"data.cache={tmp_path / 'cache'}", "trainer.grad_accum_iter=2")
        assert_close_losses(cached, expected, 1e-4)
    assert metric(joint_run, "train/loss_vision") and not metric(policy_run, "train/loss_vision")


def train_on_ranks(config, overrides):
    halation.train(config, overrides)


@pytest.mark.slow
@pytest.mark.parametrize("sequence_size", [1, 2])
def test_two_ranks_give_the_losses_of_one(mot_config_path, arm, joint_run, run, sequence_size):
    keys = [f"job.path_local={run}", f"data.path={arm}", f"parallel.sequence_parallel_size={sequence_size}"]
    run_on_ranks(2, train_on_ranks, mot_config_path, [*keys, *POLICY, *JOINT])
    assert_close_losses(run, joint_run, 1e-4)


def test_actions_alone_read_no_later_frame(train_arm):
    shapes = set()

    class Watch(Callback):
        def on_training_step_start(self, model, data_batch, iteration):
            shapes.update(clip.shape for clip in data_batch["pixels"])

    train_arm("trainer.max_iter=1", callbacks=[Watch()])
    assert shapes == {(3, 1, 16, 32)}


def test_a_list_of_one_camera_is_that_camera(train_mot, arm, tmp_path):
    keys = [f"data.path={arm}", "data.frames=5"]
    named = train_mot(*keys, "data.robot.camera=wrist", run=tmp_path / "named")
    assert_same_run(train_mot(*keys, "data.robot.cameras=[wrist]"), named)
    assert halation.load(named).policy().select_action(observation()).shape == (3,)


@pytest.mark.parametrize(
    "change",
    ["data.robot.relative=[]", "data.robot.cameras=[wrist,top]", "data.robot.stride=2", "data.robot.angles=[]"],
)
def test_another_meaning_of_the_data_is_refused_on_resume(train_arm, policy_run, run, change):
    with pytest.raises(HalationError, match=r"data\.robot: was"):
        train_arm(change, "data.allow_changes=true", run=shutil.copytree(policy_run, run))


def test_a_changed_second_camera_is_refused_on_resume_and_encoded_again(train_arm, arm, run, tmp_path):
    keys = [f"data.path={shutil.copytree(arm, tmp_path / 'arm')}", f"data.cache={tmp_path / 'cache'}"]
    train_arm(*keys, "trainer.max_iter=1", run=run)
    write_video(tmp_path / "arm/wrist.mp4", [observation(3)["wrist"]] * 27, rate=10)
    with pytest.raises(HalationError, match=r"changed.*wrist\.mp4"):
        train_arm(*keys, run=run)
    train_arm(*keys, "trainer.max_iter=1")
    assert len(list(tmp_path.glob("cache/*.safetensors"))) == 6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("data.frames=1", "data.frames is 1, which leaves no action .* set it to 9"),
        ("data.windows=4", "data.robot.stride frames; remove data.windows"),
        ("model.tasks={actions_only: 0, text_to_video: 1}", "data.robot.state is for a model that learns actions"),
        ("model.action_dim=3", "4 columns, with two for an angle, and model.action_dim is 3"),
        ("callbacks.video_preview={every_n: 2}", "trained on actions_only alone, and makes no pictures or video"),
    ],
)
def test_what_a_policy_cannot_take_stops_the_run_at_once(train_arm, change, message):
    with pytest.raises(HalationError, match=message):
        train_arm(change)


def test_data_without_actions_is_refused(train_mot):
    with pytest.raises(HalationError, match="has actions_only, but the data has no actions"):
        train_mot("model.tasks={actions_only: 1}")


def test_a_plan_counts_the_work_of_a_step_and_needs_no_data(mot_config_path, arm, train_arm):
    flops = []

    class Count(Callback):
        def on_training_step_batch_end(self, model, data_batch, output_batch, loss, iteration):
            flops.append(output_batch["work"].forward_flops + output_batch["work"].backward_flops)

    def plan(*keys):
        return json.loads(invoke("plan", mot_config_path, *POLICY, *keys, "--hardware", "H100", "--json"))

    train_arm("model.caption_dropout=0", "trainer.max_iter=1", callbacks=[Count()])
    planned = plan(f"data.path={arm}", "model.caption_dropout=0")["flops"]
    assert planned["forward"] + planned["backward"] == flops[0]
    alone, joint = (plan("data.path=/absent", *keys)["tokens_per_step"] for keys in ([], ["model.tasks.policy=100"]))
    assert alone < joint


def test_a_chunk_is_handed_out_an_action_at_a_time(policy_run, policy):
    first, later = (policy.predict_action_chunk(observation(k)) for k in (2, 4))
    assert (first.dtype, first.shape) == (np.float32, (4, 3)) and not np.array_equal(first, later)
    assert (first[:, 1] == 7).all() and abs(first[:, 0] - 104).max() < 8 and abs(first[:, 2]).max() <= np.pi
    eager = halation.load(policy_run).policy(actions_per_chunk=2)
    assert np.array_equal([eager.select_action(observation(k)) for k in (2, 3, 4)], [*first[:2], later[0]])
    eager.reset()
    assert np.array_equal(eager.select_action(observation(2)), first[0])
    for options in ({"seed": 1}, {"num_steps": 2}):
        assert not np.array_equal(
            halation.load(policy_run).policy(**options).predict_action_chunk(observation()), first
        )


def test_a_live_observation_is_seen_as_the_dataset_is(policy_run, policy, arm):
    sample, (top, wrist) = open_run(policy_run).dataset.samples[0], map(read_clip, (arm / "top.mp4", arm / "wrist.mp4"))
    expected = policy.act("Push", sample.read(View(4)), sample.read_state(View(4)))
    live = {"top": top[4], "wrist": torch.from_numpy(wrist[7]), STATE: observation(4)[STATE].tolist(), "reward": 1}
    assert np.array_equal(policy.predict_action_chunk(live), expected)


def test_a_picture_that_is_cropped_already_is_taken_with_a_warning(policy, caplog):
    cropped = policy.predict_action_chunk(observation() | {"top": observation()["top"][:16, :16]})
    assert np.array_equal(cropped, policy.predict_action_chunk(observation())) and "not padded" in caplog.text


def test_the_history_is_kept_from_step_to_step(joint_run):
    policy = halation.load(joint_run).policy(actions_per_chunk=1)
    for now in range(7):
        history = stacked([max(k, 0) for k in range(now - 4, now + 1)])
        assert np.array_equal(policy.select_action(observation(now)), policy.predict_action_chunk(history)[0])
    with pytest.raises(HalationError, match=r"top must have the shape \[5, H, W, 3\], oldest first"):
        policy.predict_action_chunk(observation())


def test_a_policy_recalls_its_last_action_as_the_dataset_does(train_arm):
    keys = [f"data.robot.state=[{STATE}, last.action]", "data.robot.relative=[action=last.action]"]
    run = train_arm(*keys, "trainer.max_iter=1")
    sample, policy = open_run(run).dataset.samples[0], halation.load(run).policy(actions_per_chunk=1)
    last = action(10)  # the middle one of the episodes' first actions
    np.testing.assert_allclose(sample.episode.state[:3, 3:], [last, action(0), action(1)], rtol=1e-6)
    for frame in range(3):
        expected = policy.predict_action_chunk(observation(frame) | {"last.action": last})[0]
        last = policy.select_action(observation(frame))
        assert np.array_equal(last, expected)
    with pytest.raises(HalationError, match=r"has no state last\.action"):
        policy.predict_action_chunk(observation())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"wrist": None}, "has no camera wrist; it has .*'top'"),
        ({STATE: None}, f"has no state {STATE}"),
        ({"top": np.zeros((3, 32, 64), np.uint8)}, r"top must have the shape \[H, W, 3\], not \[3, 32, 64\]"),
        ({"top": np.zeros((32, 64, 3))}, "must give uint8 from 0 to 255, not float64"),
        ({"top": np.zeros((64, 32, 3), np.uint8)}, "give a picture of 64x32, or of those proportions and 16x16"),
        ({"top": np.zeros((224, 224, 3), np.uint8)}, "top gives 224x224 pixels .* not padded"),
        ({"task": "x" * 40_000}, "has 40,000 characters"),
        ({"k" * 200: {"k" * 200: 1}}, "a key of over 256 characters"),
        ({"wrist": np.zeros((0, 0, 3), np.uint8)}, "wrist gives 0x0 pixels"),
        ({STATE: [1, 2]}, r"must have the shape \[3\], not \[2\]"),
        ({STATE: [1, [2], 3]}, "is not an array"),
        ({STATE: ["1", "2", "3"]}, "must hold numbers"),
        ({STATE: [1, np.nan, 3]}, f"value 1 of the state {STATE} is nan"),
        ({STATE: [1, 2, 1e300]}, "is inf"),
        ({"task": 3}, "must be text"),
    ],
)
def test_a_bad_observation_is_named_even_within_a_chunk(policy, change, message):
    policy.reset()
    policy.select_action(observation())
    with pytest.raises(HalationError, match=message):
        policy.select_action({key: value for key, value in (observation() | change).items() if value is not None})
    assert np.array_equal(policy.select_action(observation()), policy.predict_action_chunk(observation())[1])


def test_the_instruction_may_be_left_out_only_if_there_was_one(train_arm, policy, tmp_path):
    bare = {key: value for key, value in observation().items() if key != "task"}
    assert np.array_equal(policy.predict_action_chunk(bare), policy.predict_action_chunk(observation()))
    assert not np.array_equal(policy.predict_action_chunk(bare), policy.predict_action_chunk(bare | {"task": "Pull"}))
    run = train_arm(f"data.path={write_arm(tmp_path, 'ABC')}", "trainer.max_iter=1")
    with pytest.raises(HalationError, match="trained on several instructions"):
        halation.load(run).policy().select_action(bare)


def test_what_is_no_policy_says_so(finished_run, train_arm, policy_run):
    for run in (finished_run, train_arm("model.tasks={actions_only: 0, forward_dynamics: 1}", "trainer.max_iter=1")):
        with pytest.raises(HalationError, match="this model chooses no actions"):
            halation.load(run).policy()
    with pytest.raises(HalationError, match=r"num_steps must be a whole number, not 2\.5"):
        halation.load(policy_run).policy(num_steps=2.5)
    with pytest.raises(HalationError, match="actions_per_chunk must be from 1 to 4, not 5"):
        halation.load(policy_run).policy(actions_per_chunk=5)


def test_a_run_on_whole_windows_acts_without_decoding(train_mot, robot):
    model, picture = halation.load(train_mot(f"data.path={robot}", "data.frames=5")), observation()["top"]
    seen = torch.from_numpy(picture[:16, :32]).movedim(-1, 0)[:, None] / 127.5 - 1
    expected = model.denoiser.generate("policy", "Push", pixels=seen, num_steps=4, cfg_scale=1).actions
    model.denoiser.decode = None
    assert np.array_equal(model.policy().predict_action_chunk({"any": picture, "task": "Push"}), expected)
    with pytest.raises(HalationError, match="must hold exactly one picture"):
        model.policy().select_action(observation())


def test_an_export_gives_the_runs_actions(policy_run, joint_run, tmp_path):
    for run, seen in ((policy_run, observation()), (joint_run, stacked(range(5)))):
        invoke("export", run, "--out", out := tmp_path / run.name)
        ours, theirs = (halation.load(each).policy().predict_action_chunk(seen) for each in (run, out))
        assert np.array_equal(ours, theirs)
        card = (out / "README.md").read_text()
        assert "halation serve" in card and "`data.robot`" in card and ("halation sample" in card) == (run == joint_run)


def test_sample_takes_the_state_from_a_file(policy_run, joint_run, tmp_path):
    write_png(picture := tmp_path / "both.png", np.zeros((16, 32, 3), np.uint8))
    (state := tmp_path / "state.json").write_text(json.dumps({STATE: [3, 0, 100]}))
    given = ["--input", picture, "--state", state, "--num-steps", 2]
    invoke("sample", policy_run, "--out", tmp_path / "alone", *given)
    assert [path.name for path in (tmp_path / "alone").iterdir()] == ["0.json"]
    state.write_text(json.dumps({STATE: [[3, 0, 100]] * 5}))
    invoke("sample", joint_run, "--out", tmp_path / "joint", "--actions", tmp_path / "alone/0.json", *given)
    assert read_clip(tmp_path / "joint/0.mp4").shape == (9, 16, 32, 3)
    for arguments, message in [
        ((policy_run, *given), r"state.json: the state .* must have the shape \[3\]"),
        ((policy_run, *given[:2]), "add --state FILE"),
        ((joint_run, *given), "for image_to_video, leave out --state"),
        ((policy_run, "--task", "policy", *given), "trained on actions_only alone"),
    ]:
        with pytest.raises(HalationError, match=message):
            invoke("sample", *arguments, "--out", tmp_path / "never")


def test_a_tokenizer_is_fitted_to_every_camera(arm, tmp_path):
    copy, weights = shutil.copytree(arm, tmp_path / "arm"), []
    for out in (tmp_path / "first", tmp_path / "second"):
        invoke("fit-tokenizer", copy, "--out", out, "--steps", 1, "--width", 4, "--size", "16x16", "--frames", 1)
        weights.append(halation.load_tokenizer(out).fingerprint)
        write_video(copy / "wrist.mp4", [observation(3)["wrist"]] * 27, rate=10)
    assert weights[0] != weights[1]
    (copy / "wrist.mp4").write_text("version https://git-lfs.github.com/spec/v1")
    assert invoke("fit-tokenizer", copy, "--out", tmp_path / "third", "--steps", 1, "--width", 4, "--frames", 1)


def test_an_instruction_gets_the_prefix_of_its_source(train_mot, arm):
    keys = [f"data.sources=[{{path: {arm}, caption_prefix: 'Robot: '}}]", "data.caption_prefix=Other"]
    policy = halation.load(train_mot(*POLICY, *keys, "trainer.max_iter=1")).policy()
    chunks = [policy.predict_action_chunk(observation() | {"task": text}) for text in ("Push", "Robot: Push", None)]
    assert np.array_equal(chunks[0], chunks[1]) and np.array_equal(chunks[0], chunks[2])


def test_allowed_changes_do_not_cover_another_camera(train_arm):
    run = train_arm("data.robot.cameras=[top]", "trainer.max_iter=1")
    with pytest.raises(HalationError, match=r"data\.robot \(features\): was \['top'"):
        train_arm("data.robot.cameras=[wrist]", "data.allow_changes=true", run=run)


def test_among_other_video_a_task_with_actions_has_the_robots_clip(train_mot, arm, clips, tmp_path):
    sources = [*POLICY, f"data.sources=[{{path: {arm}}}, {{path: {clips}}}]", "trainer.max_iter=2"]
    model = halation.load(train_mot(*sources, "model.tasks={actions_only: 1, policy: 1, text_to_video: 1}"))
    (state := tmp_path / "state.json").write_text(json.dumps({STATE: [3, 0, 100]}))
    given = {"input": arm / "top.mp4", "state": state, "num_steps": 1}
    _, made = next(model.samples("Push", task="policy", **given))
    assert model.denoiser.facts.size == (16, 16) and (made.pixels.shape, len(made.actions)) == ((3, 5, 16, 32), 4)


def test_generate_says_that_a_policy_makes_no_frames(policy_run, arm, tmp_path):
    (state := tmp_path / "state.json").write_text(json.dumps({STATE: [3, 0, 100]}))
    with pytest.raises(HalationError, match="this run makes actions alone"):
        halation.load(policy_run).generate(input=arm / "top.mp4", state=state, num_steps=1)
