"""The `data` section."""

from typing import Annotated

from pydantic import AfterValidator, Field, NonNegativeInt, PlainSerializer, PlainValidator, PositiveInt

from halation.geometry import Size, check_frames, parse_size
from halation.sections import Section


class DataConfig(Section):
    path: str = Field(min_length=1)
    size: Annotated[Size, PlainValidator(lambda text: parse_size(str(text))), PlainSerializer(str)] = Size(256, 256)
    frames: Annotated[int, AfterValidator(check_frames)] = 1
    global_batch_size: PositiveInt = 32
    num_workers: NonNegativeInt = 0
    held_out: NonNegativeInt | None = None  # samples; by default 5% of them, and at most 256
