"""What a run knows of its robot: what it observes, and how its state and actions become features."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, islice

import numpy as np

from halation.data.episodes import ChunkSample
from halation.data.records import LAST, RobotSchema
from halation.data.samples import Sample
from halation.data.scaling import Scaling, difference, find_angles, turns_of, wrapped
from halation.errors import HalationError
from halation.geometry import Size

_NOTHING = Scaling([], [], [])

log = logging.getLogger(__name__)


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
    caption_prefix: str = ""  # what training put before each instruction

    @property
    def history(self) -> int:
        return len(self.lags)

    @property
    def tiled_size(self) -> Size:
        return Size(self.size.width * len(self.cameras), self.size.height)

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
    absolute = [None] * len(actions.angles)
    return RobotFacts(
        cameras=[("", None)],
        size=size,
        frames=frames,
        fps=fps,
        lags=[0],
        chunk=chunk,
        instruction=None,
        state_columns=[],
        relative=[*absolute],
        recalled=[],
        opening_state=[],
        action_angles=[*absolute],
        actions=actions,
        state=_NOTHING,
        motion=_NOTHING,
    )


def common_instruction(samples: Iterable[Sample]) -> str | None:
    texts = {text for sample in samples for text in sample.record.captions or [""]}
    return texts.pop() if len(texts) == 1 else None


def gather_robot(
    schema: RobotSchema, action_names: list[str], samples: Sequence[ChunkSample], prefix: str
) -> RobotFacts:
    first, episodes = samples[0], [sample.episode for sample in samples]
    if len(kinds := {(x.camera_size, x.framing.frames, x.episode.fps) for x in samples}) > 1:
        found = " and ".join(f"{frames} frames of {size} at {rate:g} Hz" for size, frames, rate in sorted(kinds))
        raise HalationError(f"a policy has one size, length and rate, but the robot's episodes give {found}")

    actions, states = [episode.actions for episode in episodes], [episode.state for episode in episodes]
    action_angles, state_angles = _angles(schema, action_names, actions, states)
    robot = RobotFacts(
        cameras=[(name, Size(*x.probe[:2])) for name, (_, x) in zip(schema.cameras, first.files, strict=True)],
        size=first.camera_size,
        frames=first.framing.frames or 1,
        fps=first.fps,
        lags=first.lags,
        chunk=first.action_steps,
        instruction=common_instruction(samples),
        state_columns=list(schema.state_columns.items()),
        relative=schema.relative,
        recalled=schema.recalled,
        opening_state=schema.opening_state,
        action_angles=action_angles,
        actions=_NOTHING,  # It and the motion are fitted to what these facts make of the episodes.
        state=Scaling.fit(state_angles, lambda: states),
        motion=_NOTHING,
        caption_prefix=prefix,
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


def _angles(
    schema: RobotSchema, action_names: list[str], actions: list[np.ndarray], states: list[np.ndarray]
) -> tuple[list[float | None], list[float | None]]:
    of_actions, of_state = (
        find_angles(values) if schema.angles is None else [name in schema.angles for name in names]
        for names, values in ((action_names, actions), (schema.state_names, states))
    )
    for ours, theirs in enumerate(schema.relative):  # One of a pair may never have been seen to wrap.
        if theirs is not None:
            of_actions[ours] = of_state[theirs] = of_actions[ours] or of_state[theirs]
    if found := dict.fromkeys(compress(action_names + schema.state_names, of_actions + of_state)):
        log.info("These values are taken for angles that wrap: %s.", ", ".join(found))
    return turns_of(actions, action_names, of_actions), turns_of(states, schema.state_names, of_state)
