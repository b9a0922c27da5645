"""A robot's episodes as a policy's samples, and the scale of their values."""

import json
import math
import shutil
from dataclasses import asdict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from robots import LENGTHS, STARTS, STATE, action, shown, state

from halation import HalationError
from halation.data.batch import DataFacts
from halation.data.facts import gather_facts
from halation.data.framing import Chunking, Framing
from halation.data.opening import open_dataset
from halation.data.readers import RobotConfig
from halation.data.samples import View
from halation.data.scaling import Scaling, difference, find_angles, turns_of
from halation.geometry import Size
from halation.sections import validate


def episodes(path, frames=5, chunking=(), fps=None, **keys):
    framing = Framing((Size(16, 16),), frames, fps, chunking=None if chunking is None else Chunking(*chunking))
    robot = validate(RobotConfig, {"cameras": ["top", "wrist"], "state": [STATE]} | keys, ("data", "robot"))
    return open_dataset(path, framing, robot=robot)


def robot_of(dataset):
    return gather_facts(dataset, range(len(dataset))).robot


@pytest.mark.parametrize("segment_frames", [None, 5])
@pytest.mark.parametrize(
    ("history", "stride", "has_future"), [(1, 1, True), (5, 1, True), (5, 2, False), (1, 1, False)]
)
def test_cameras_state_and_actions_are_of_one_moment_up_to_the_episodes_end(
    arm, history, stride, has_future, segment_frames
):
    dataset, first = episodes(arm, history + 4, (history, stride, has_future), segment_frames=segment_frames), 0
    for sample in dataset.samples:
        last, windows = first + sample.length - 1, range(len(sample.starts))
        assert [first + start for start in sample.starts] == list(range(first, last + 1, stride))
        for window, at_once in zip(windows, sample.read_run(windows), strict=True):
            now, view = first + window * stride, View(window)
            frames = np.clip(range(now - history + 1, now + 1 + 4 * has_future), first, last).tolist()
            assert shown(sample.read(view)) == (frames, frames) and np.array_equal(at_once, sample.read(view))
            assert np.array_equal(sample.read_state(view), np.float32([state(k) for k in frames[:history]]))
            taken = np.float32([action(k) for k in range(now, min(now + 4, last + 1))])
            assert np.array_equal(sample.read_actions(view), taken)
        first = last + 1
    assert first == sum(LENGTHS)


def test_at_a_lower_frame_rate_the_actions_keep_their_own(arm):
    sample = episodes(arm, 9, (5,), fps=5).samples[0]
    assert (sample.action_steps, sample.lags) == (8, [8, 6, 4, 2, 0])
    assert shown(sample.read(View(2)))[1] == [0, 0, 0, 2, 4, 6, 8, 8, 8]
    assert sample.read_state(View(2))[:, 2].tolist() == [100, 100, 100, 102, 104]
    assert sample.read_actions(View(2))[0].tolist() == pytest.approx(action(4))
    with pytest.raises(HalationError, match=r"a history needs a data\.fps that divides the robot's rate, 10 Hz"):
        episodes(arm, 9, (5,), fps=7)


def test_cameras_keep_their_order_in_whole_windows_too(arm):
    sample = episodes(arm, chunking=None, cameras=["wrist", "top"], state=[]).samples[1]
    assert sample.size == (32, 16) and shown(sample.read(View())[:, :, ::-1]) == ([10, 11, 12, 13, 14],) * 2


def test_the_segments_of_an_episode_are_held_out_together_unless_it_is_the_only_one(arm, tmp_path):
    assert episodes(arm, segment_frames=4).groups.tolist() == [0, 0, 1, 1, 2, 2]
    listing = shutil.copytree(arm, tmp_path / "one") / "meta/episodes/file-000.parquet"
    pq.write_table(pq.read_table(listing)[:1], listing)
    assert episodes(tmp_path / "one", segment_frames=4).groups.tolist() == [0, 1]


@pytest.mark.parametrize("relative", [[], ["action.x"], [f"action.x={STATE}.x", "action.roll"]])
def test_features_have_unit_scale_never_wrap_and_give_the_actions_back(arm, relative):
    dataset = episodes(arm, 9, (5,), relative=relative)
    facts = gather_facts(dataset, range(len(dataset)))
    assert DataFacts.from_json(json.loads(json.dumps(facts.to_json()))) == facts
    robot, chunks, states = facts.robot, [], []
    for sample, view in ((x, View(window)) for x in dataset.samples for window in range(len(x.starts))):
        taken, seen = sample.read_actions(view), sample.read_state(view)
        chunks.append(robot.encode_actions(taken, seen[-1]))
        states.append(robot.encode_state(seen))
        np.testing.assert_allclose(robot.decode_actions(chunks[-1], seen[-1]), taken, atol=2e-5)
        assert abs(np.diff(chunks[-1][:, 2])).max(initial=0) < 1.1  # The roll's leap would be 2 and more.
    assert robot.action_angles == [None, None, -math.pi] and robot.state.angles == [None, -math.pi, None]
    # An absolute action counts once, and a relative one once for each chunk that holds it.
    rows = np.concatenate(chunks if relative else [chunk[:1] for chunk in chunks])
    for features in (rows, np.array(states)):
        assert abs(features.mean(0)).max() < 1e-3 and set(features.std(0).round(2).tolist()) == {0, 1}
    assert (robot.decode_actions(np.full_like(chunks[0], 5), seen[-1])[:, 1] == 7).all()
    assert robot.encode_state(seen + np.float32([50, 0, 0]))[0] == 0


def test_stated_angles_take_the_place_of_those_that_are_found(arm):
    assert robot_of(episodes(arm, angles=[])).action_angles == [None] * 3
    robot = robot_of(episodes(arm, angles=["action.roll"], relative=["action.roll"]))
    assert robot.state.angles == [None, -math.pi, None] and robot.actions.angles == [None] * 3


def test_only_what_wraps_is_taken_for_an_angle():
    turning, random = np.linspace(0, 20, 200), np.random.default_rng(0)
    columns = [turning % math.tau, turning % math.tau - math.pi, turning, np.sin(turning), (turning > 9) * 2.0 - 1]
    columns += [random.uniform(-3.1, 3.1, 200), (turning > 9) * 100.0, (turning > 9) * 6.0]
    assert find_angles([np.stack(columns, 1)]) == [True, True, *[False] * 6]


@pytest.mark.parametrize("ends", [(-3.1, 3.1), (0.1, 6.2), (-0.02, 3.7), (-6, -1), (20, 25)])
def test_an_angle_comes_back_in_the_turn_that_it_was_recorded_in(ends):
    values = np.linspace(*ends, 9, dtype=np.float32)[:, None]
    scaling = Scaling.fit(turns_of([values], ["roll"], [True]), lambda: [values])
    np.testing.assert_allclose(scaling.decode(scaling.encode(values)), values, atol=1e-5)


def test_an_angle_of_more_than_a_turn_is_refused(arm):
    with pytest.raises(HalationError, match=r"action\.x is taken for an angle, but runs from 100 to 125"):
        robot_of(episodes(arm, angles=["action.x"]))


def test_droids_roll_is_found(shared):
    pose = "observation.state.cartesian_position"
    keys = {"cameras": [], "actions": [pose], "state": [pose, "observation.state.joint_positions"]}
    robot = robot_of(episodes(shared / "data/droid", **keys))
    assert robot.action_angles == [None, None, None, -math.pi, None, None] and set(robot.state.angles[6:]) == {None}


@given(arrays(np.float32, (6, 2), elements=st.floats(-3.125, 3.125, width=32)), st.sampled_from([0, -math.pi]))
def test_scaling_is_undone(values, lowest):
    values = values + np.float32([0, lowest + math.pi])
    scaling = Scaling.fit([None, lowest], lambda: [values[:2], values[2:]])
    assert Scaling(**asdict(scaling)) == scaling
    np.testing.assert_allclose(scaling.decode(scaling.encode(values)), values, atol=1e-4)
    assert abs(difference(values, values[::-1], [None, lowest])[:, 1]).max() <= math.pi + 1e-6


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"cameras": ["top", "side"]}, "data.robot.cameras has side, but .* lists top, wrist"),
        ({"cameras": ["top", "top"]}, "top is listed twice"),
        ({"camera": "top"}, "cameras takes the place of camera"),
        ({"state": ["joints"]}, "has no column joints; set data.robot.state to some of"),
        ({"state": [], "relative": ["action"]}, "name its columns in data.robot.state"),
        ({"relative": ["action"]}, "action.grip, and no value of the state has its name; write the pair out"),
        ({"relative": [f"action={STATE}.x"]}, f"action has 3 values, and {STATE}.x 1"),
        ({"angles": ["yaw"]}, "data.robot.angles has yaw, which is none of action, "),
        ({"state": ["last.speed"]}, "state has last.speed, but speed is not among the actions"),
        ({"history": 2}, "data.robot.history: .*use 1 or 5"),
        ({"actions": []}, "state does nothing without actions"),
    ],
)
def test_a_mistake_in_the_keys_is_named(arm, keys, message):
    with pytest.raises(HalationError, match=message):
        episodes(arm, **keys)


def test_names_may_be_one_text_with_commas(arm):
    assert episodes(arm, cameras="top, wrist", state=STATE).robot == episodes(arm).robot


def test_faults_of_a_second_camera_and_of_the_state_are_named(arm, tmp_path):
    copy = shutil.copytree(arm, tmp_path / "arm")
    rows = pq.read_table(listing := copy / "meta/episodes/file-000.parquet").to_pylist()
    rows[2]["videos/wrist/from_timestamp"] += 1
    pq.write_table(pa.Table.from_pylist(rows), listing)
    dataset = episodes(copy)
    assert len(dataset) == 2 and "episode 2 runs to 3.6" in dataset.skipped[0].reason
    (copy / "wrist.mp4").write_bytes(b"damaged")
    with pytest.raises(HalationError, match=r"its other camera, .*wrist.mp4, cannot be read"):
        episodes(copy)
    rows = pq.read_table(copy / "rows.parquet").to_pylist()
    rows[STARTS[1] + 2][STATE][0] = math.nan
    pq.write_table(pa.Table.from_pylist(rows), copy / "rows.parquet")
    with pytest.raises(HalationError, match=f"episode 1, frame 2 .* non-finite state, nan, in the column {STATE}"):
        episodes(copy)
