"""What a run knows of its robot: what it observes, and how its state and actions become features."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np

from halation.data.episodes import ChunkSample
from halation.data.records import LAST, RobotSchema
from halation.data.scaling import Scaling, difference, find_angles, wrapped
from halation.errors import HalationError
from halation.geometry import Size


@dataclass(frozen=True)
class RobotFacts:
    cameras: list[tuple[str, Size | None]]  # from left to right, each with the size that it was recorded at
    size: Size  # of one camera's picture, as the model sees it
    frames: int  # of a window, with its history
    fps: float
    lags: list[int]  # how many steps each observation of the history lies back; the last is 0
    chunk: int  # actions
    instruction: str | None  # if all episodes have the same
    state_columns: list[tuple[str, int]]  # each with its width
    relative: list[int | None]  # for each value of an action, the place in the state that it is counted from
    recalled: list[int | None]  # for each value of the state, the place in the last action that it repeats
    opening_state: list[float]  # Its recalled values stand in for the action before an episode.
    action_angles: list[float | None]
    actions: Scaling
    state: Scaling
    motion: Scaling  # of the earlier states less the present one, side by side

    @property
    def history(self) -> int:
        return len(self.lags)

    @property
    def state_features(self) -> int:
        return len(self.state.mean) + len(self.motion.mean)

    def encode_state(self, states: np.ndarray) -> np.ndarray:
        """Return [features] for [history, S]. A speed is far smaller than a position, so it has its own scale."""
        return np.hstack([self.state.encode(states[-1:]), self.motion.encode(self.motion_of(states[None]))])[0]

    def encode_actions(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Return [steps, features] for [steps, A] and the present state, [S]."""
        return self.actions.encode(self.counted_from(actions, state))

    def decode_actions(self, features: np.ndarray, state: np.ndarray) -> np.ndarray:
        actions, (ours, theirs) = self.actions.decode(features), self._pairs
        actions[:, ours] += state[theirs]
        return wrapped(actions, self.action_angles)

    def recalled_columns(self, action: np.ndarray | None) -> dict[str, list[float]]:
        """Return the columns of the state that repeat the last action, which is None at an episode's start."""
        values = (
            x if action is None or place is None else float(action[place])
            for x, place in zip(self.opening_state, self.recalled, strict=True)
        )
        columns = {name: list(islice(values, width)) for name, width in self.state_columns}
        return {name: column for name, column in columns.items() if name.startswith(LAST)}

    def counted_from(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
        (ours, theirs), actions = self._pairs, actions.copy()
        actions[:, ours] = difference(actions[:, ours], state[..., theirs], [self.action_angles[x] for x in ours])
        return actions

    def motion_of(self, states: np.ndarray) -> np.ndarray:
        """Return [N, (history - 1) * S] for [N, history, S]."""
        return difference(states[:, :-1], states[:, -1:], self.state.angles).reshape(len(states), -1)

    @cached_property
    def _pairs(self) -> tuple[list[int], list[int]]:
        pairs = {ours: theirs for ours, theirs in enumerate(self.relative) if theirs is not None}
        return list(pairs), list(pairs.values())


def plain_robot(size: Size, frames: int, fps: float, chunk: int, actions: Scaling) -> RobotFacts:
    """Describe a robot of one camera without a name, which has no state."""
    nothing, absolute = Scaling([], [], []), [None] * len(actions.angles)
    return RobotFacts(
        [("", None)],
        size,
        frames,
        fps,
        [0],
        chunk,
        None,
        [],
        [*absolute],
        [],
        [],
        [*absolute],
        actions,
        nothing,
        nothing,
    )


def gather_robot(schema: RobotSchema, action_names: list[str], samples: Sequence[ChunkSample]) -> RobotFacts:
    first, episodes = samples[0], [sample.episode for sample in samples]
    if len(kinds := {(x.camera_size, x.framing.frames, x.episode.fps) for x in samples}) > 1:
        found = " and ".join(f"{frames} frames of {size} at {rate:g} Hz" for size, frames, rate in sorted(kinds))
        raise HalationError(f"a policy has one size, length and rate, but the robot's episodes give {found}")

    def angles_of(names: list[str], values: list[np.ndarray]) -> list[float | None]:
        return find_angles(values, None if schema.angles is None else [name in schema.angles for name in names])

    actions, states = [episode.actions for episode in episodes], [episode.state for episode in episodes]
    action_angles, state_angles = angles_of(action_names, actions), angles_of(schema.state_names, states)
    for ours, theirs in enumerate(schema.relative):  # One of a pair may never have been seen to wrap.
        if theirs is not None and (action_angles[ours] is None) != (state_angles[theirs] is None):
            (action_angles[ours],) = find_angles([each[:, [ours]] for each in actions], [True])
            (state_angles[theirs],) = find_angles([each[:, [theirs]] for each in states], [True])
    instructions = {text for sample in samples for text in sample.record.captions or [""]}
    state = Scaling.fit(state_angles, lambda: states)
    robot = RobotFacts(
        cameras=[(name, Size(*x.probe[:2])) for name, (_, x) in zip(schema.cameras, first.files, strict=True)],
        size=first.camera_size,
        frames=first.framing.frames or 1,
        fps=first.fps,
        lags=first.lags,
        chunk=first.action_steps,
        instruction=instructions.pop() if len(instructions) == 1 else None,
        state_columns=list(schema.state_columns.items()),
        relative=schema.relative,
        recalled=schema.recalled,
        opening_state=schema.opening_state,
        action_angles=action_angles,
        actions=state,
        state=state,
        motion=state,
    )

    def targets() -> Iterator[np.ndarray]:
        """An absolute action is the same wherever in a chunk it lies."""
        offsets = range(robot.chunk if any(place is not None for place in schema.relative) else 1)
        for taken, seen in zip(actions, states, strict=True):
            yield np.vstack([robot.counted_from(taken[k:], seen[: len(seen) - k]) for k in offsets[: len(seen)]])

    def motions() -> Iterator[np.ndarray]:
        return (robot.motion_of(x[np.maximum(np.arange(len(x))[:, None] - np.array(robot.lags), 0)]) for x in states)

    absolute = [lowest if x is None else None for lowest, x in zip(action_angles, schema.relative, strict=True)]
    motion = Scaling.fit([None] * len(state_angles) * (robot.history - 1), motions)
    return replace(robot, actions=Scaling.fit(absolute, targets), motion=motion)
