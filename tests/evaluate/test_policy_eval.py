"""A policy's action error and success rate."""

import json
import shutil

import numpy as np
import pytest

pytest.importorskip("gymnasium")

from builders import invoke
from robot_envs import PLAYED
from robots import LENGTHS, STARTS, action, observation, shown
from scipy.stats import binomtest, circmean

import halation
from halation import HalationError, read_clip
from halation.data.samples import View
from halation.evaluate import open_run
from halation.evaluate.rollouts import wilson_interval


@pytest.fixture
def run(policy_run, tmp_path):
    PLAYED.clear()
    return shutil.copytree(policy_run, tmp_path / "run")


def measured(run, *options):
    return json.loads(invoke("eval", run, "--json", *options))


def test_the_errors_are_those_of_the_held_out_episode_worked_out_by_hand(run):
    subject, policy = open_run(run), halation.load(run).policy()
    (held,) = (index for index, _ in subject.order.held_out)
    episodes = [np.array([action(k) for k in range(x, x + n)]) for x, n in zip(STARTS, LENGTHS, strict=True)]
    truth, trained = episodes.pop(held), np.concatenate(episodes)
    mean, sample = np.array([trained[:, 0].mean(), 7, circmean(trained[:, 2])]), subject.dataset.samples[held]

    def apart(a, b):
        return np.stack([(a - b)[:, 0], np.angle(np.exp(1j * (a - b)[:, 2]))], 1)

    spread, errors = np.sqrt(np.square(apart(trained, mean)).mean(0)), []
    for now in range(1, len(truth)):
        chunk = truth[now : now + 4]
        made = policy.act("Push", sample.read(View(now)), sample.read_state(View(now)))[: len(chunk)]
        errors.append([np.mean(abs(apart(chunk, guess)) / spread) for guess in (made, mean, truth[now - 1])])
    results = measured(run)
    found = [results[key] for key in ("action_error", "action_error_of_mean", "action_error_of_last")]
    assert found == pytest.approx(np.mean(errors, 0).tolist(), rel=1e-4) and results["action_chunks"] == len(errors)
    assert results == json.loads((run / "eval.json").read_text()) and results["features"] is None


def test_episodes_are_seeded_and_a_few_are_kept_as_video(run):
    results, policy = (
        measured(run, "--env", "robot_envs:Arm-v0", "--episodes", 7, "--seed", 1),
        halation.load(run).policy(seed=1),
    )
    assert [seed for seed, _ in PLAYED] == list(range(1_000_001, 1_000_008))
    assert results["successes"] == [False, True, False, False, True, False, False] and results["success_rate"] == 2 / 7
    assert results["success_interval"] == pytest.approx(binomtest(2, 7).proportion_ci(method="wilson"))
    expected = [policy.select_action(observation(step)) for step in range(6)]
    assert np.array_equal(PLAYED[0][1], expected) and np.array_equal(PLAYED[1][1], expected[:3])
    assert [shown(read_clip(path))[1] for path in results["videos"]] == [[*range(7)], [*range(4)], [*range(7)]]
    assert "Success in robot_envs:Arm-v0: 50% of 2 episodes" in invoke(
        "eval", run, "--env", "robot_envs:Arm-v0", "--episodes", 2, "--seed", 1
    )


def test_an_export_runs_episodes_under_other_names(run, tmp_path):
    invoke("export", run, "--out", export := tmp_path / "export")
    options = ["--episodes", 3, "--max-steps", 4, "--actions-per-chunk", 1, "--prompt", "Pull"]
    results = measured(export, "--env", "robot_envs:OtherNames-v0", "--rename", "hand/camera=wrist", *options)
    policy = halation.load(run).policy()
    assert np.array_equal(
        PLAYED[0][1], [policy.predict_action_chunk(observation(k) | {"task": "Pull"})[0] for k in range(4)]
    )
    assert results["success_rate"] == 1 / 3 and not (export / "eval.json").exists()


def test_actions_are_clipped_and_an_episode_without_a_verdict_has_failed(run):
    assert measured(run, "--env", "robot_envs:Terse-v0", "--episodes", 3)["successes"] == [False, False, True]
    assert {action[0] for _, actions in PLAYED for action in actions} == {50}
    measured(run, "--env", "robot_envs:Arm-v0", "--episodes", 1)
    assert [path.name for path in (run / "episodes").iterdir()] == ["episode_0.mp4"]


def test_a_run_on_whole_windows_learns_its_camera_from_its_data(train_mot, arm, tmp_path):
    run = train_mot(f"data.path={arm}", "data.frames=5", run=tmp_path / "whole")
    measured(run, "--env", "robot_envs:Arm-v0", "--episodes", 1, "--no-frechet")
    expected = halation.load(run).policy().select_action({"top": observation(0)["top"], "task": "Push"})
    assert np.array_equal(PLAYED[0][1][0], expected)


@pytest.mark.parametrize(("successes", "trials"), [(0, 1), (0, 50), (50, 50), (41, 50), (1, 1000)])
def test_the_interval_is_scipys(successes, trials):
    expected = binomtest(successes, trials).proportion_ci(method="wilson")
    assert wilson_interval(successes, trials) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--env", "Absent-v0"], "cannot make Absent-v0.*\n.*--env module:ID"),
        (["--env", "absent:Arm-v0"], "No module named 'absent'"),
        (["--env", "robot_envs:OtherNames-v0"], "has no camera wrist.*\n--rename"),
        (["--env", "robot_envs:Silent-v0", "--episodes", 2], "never says whether it succeeded"),
        (["--env", "robot_envs:Wide-v0"], r"takes actions from Box.*\(4,\).* needs a Box of \(3,\)"),
        (["--env", "./envs.py:Arm-v0"], "cannot make"),
        (["--env", "robot_envs:Arm-v0", "--rename", "hand=side"], "--rename names side, but the policy reads top, "),
        (["--env", "robot_envs:Arm-v0", "--rename", "wrist"], "--rename takes KEY=FEATURE"),
        (["--episodes", 3], "--episodes is for episodes in an environment"),
        (["--cfg-scale", 2], "leave out --cfg-scale"),
    ],
)
def test_a_mistake_is_named(run, options, message):
    with pytest.raises(HalationError, match=message):
        measured(run, *options)
