"""The `data.robot` section, and the values of a dataset that its names stand for."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, model_validator

from halation.data.records import LAST
from halation.errors import HalationError, first_few
from halation.geometry import check_frames
from halation.limits import MAX_CAMERAS, MAX_FRAMES, MAX_HEADS, MAX_SAMPLES
from halation.sections import Section

Columns = Mapping[str, list[str]]  # the names of each column's values, such as action.gripper or action[3]

_OF_CHUNKS = ("state", "relative", "angles", "history", "stride")
_NAMES_SHOWN = 20


def _listed(value: Any) -> Any:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


def _unique(names: list[str]) -> list[str]:
    if twice := [name for place, name in enumerate(names) if name in names[:place]]:
        raise ValueError(f"{twice[0]} is listed twice")
    return names


_Names = Annotated[list[str], Field(max_length=MAX_HEADS), BeforeValidator(_listed), AfterValidator(_unique)]


class RobotConfig(Section):
    camera: str | None = None  # by default the first whose videos are on disk
    cameras: _Names = Field(default=[])  # side by side, in this order
    actions: list[str] = Field(default=["action"])  # columns, joined in this order; none for the video alone
    # cut each episode into samples of about this length
    segment_frames: PositiveInt | None = Field(default=None, le=MAX_SAMPLES)
    state: _Names = Field(default=[])
    relative: _Names = Field(default=[])  # each is ACTION or ACTION=STATE, and names a column or one value
    angles: _Names | None = None  # by default the values that are seen to wrap
    history: Annotated[int, Field(le=MAX_FRAMES), AfterValidator(check_frames)] = 1  # frames, with the present one
    stride: PositiveInt = Field(default=1, le=MAX_SAMPLES)  # frames from one window to the next

    @property
    def named_cameras(self) -> list[str]:
        return self.cameras if self.camera is None else [self.camera]

    @property
    def chunk_keys(self) -> list[str]:
        """These keys are set, and mean something only to a model that reads actions."""
        return [key for key in _OF_CHUNKS if getattr(self, key) != RobotConfig.model_fields[key].default]

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.camera is not None and self.cameras:
            raise ValueError("cameras takes the place of camera; remove one of the two")
        if len(self.cameras) > MAX_CAMERAS:
            raise ValueError(f"cameras lists {len(self.cameras)}, and the most is {MAX_CAMERAS}")
        if self.chunk_keys and not self.actions:
            raise ValueError(f"{self.chunk_keys[0]} does nothing without actions; name their columns, or remove it")
        for name in (name for name in self.state if name.startswith(LAST)):
            if name.removeprefix(LAST) not in self.actions:
                raise ValueError(f"state has {name}, but {name.removeprefix(LAST)} is not among the actions")
        if self.relative and not self.state:
            raise ValueError("relative counts actions from the state; name its columns in data.robot.state")
        return self


def values_named(name: str, columns: Columns, key: str) -> list[str]:
    """`name` is a column or one value, and `key` is the config's key that holds it."""
    values = [value for each in columns.values() for value in each]
    if found := columns.get(name) or [name] * (name in values):
        return found
    raise HalationError(f"data.robot.{key} has {name}, which is none of {first_few([*columns, *values], _NAMES_SHOWN)}")


def pair_with_state(relative: list[str], actions: Columns, state: Columns) -> list[int | None]:
    """Return, for each value of an action, the place in the state of the value that it is counted from."""
    pairs: dict[str, str] = {}
    for item in relative:
        ours, _, theirs = (part.strip() for part in item.partition("="))
        values = values_named(ours, actions, "relative")
        origins = values_named(theirs, state, "relative") if theirs else [_namesake(x, actions, state) for x in values]
        if len(values) != len(origins):
            raise HalationError(f"data.robot.relative: {ours} has {len(values)} values, and {theirs} {len(origins)}")
        pairs.update(zip(values, origins, strict=True))
    places = [value for each in state.values() for value in each]
    return [places.index(pairs[value]) if value in pairs else None for each in actions.values() for value in each]


def _namesake(value: str, actions: Columns, state: Columns) -> str:
    def within_column(columns: Columns) -> dict[str, str]:
        return {name: name.removeprefix(column) for column, names in columns.items() for name in names}

    if value in (theirs := within_column(state)):
        return value
    own = within_column(actions)[value]
    if len(alike := [name for name in theirs if theirs[name] == own]) != 1:
        found = f"it could mean {' or '.join(alike)}" if alike else "no value of the state has its name"
        raise HalationError(
            f"data.robot.relative has {value}, and {found}; write the pair out, as in {value}={(alike or [*theirs])[0]}"
        )
    return alike[0]
