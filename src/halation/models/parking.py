"""Make room on the device for work that needs no transformer, such as decoding a clip or embedding a prompt."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter

from torch import Tensor, nn

from halation.device_memory import free_bytes, release_cached, reports_memory
from halation.models.denoiser import Denoiser
from halation.models.lora import is_adapter
from halation.tokenizer.memory import budget_within


@contextmanager
def making_room(model: Denoiser, needed: int) -> Iterator[None]:
    """Keep the blocks' weights on the host meanwhile, unless the device has `needed` bytes to spare beside them.

    They come back in the same objects, which optimizers and averages refer to. Sharded weights stay where they are.
    """
    device, parked = model.device, list[tuple[list[Tensor], Tensor]]()
    can_park = needed and device.type != "cpu" and reports_memory(device)
    if not can_park or needed <= budget_within(free_bytes(device)):
        yield
        return
    try:
        for weights in _by_memory(model):
            parked.append((weights, weights[0].data.cpu()))
            for weight in weights:
                weight.data = weight.data.new_empty(0)
        release_cached(device)
        yield
    except BaseException as error:
        _drop_locals(error)
        raise
    finally:
        release_cached(device)
        for weights, values in parked:
            back = values.to(device)
            for weight in weights:
                weight.data = back


def _by_memory(model: Denoiser) -> Iterator[list[Tensor]]:
    """Yield each weight that is whole on the device, with those of other roles that lie in its memory."""
    for block, *others in zip(model.blocks, *(each.blocks for each in model.base_sharers), strict=True):
        for name, weight in (*block.named_parameters(), *block.named_buffers()):
            if type(weight) in (Tensor, nn.Parameter) and weight.device.type == model.device.type:
                yield [weight, *(attrgetter(name)(other) for other in others if not is_adapter(name))]


def _drop_locals(error: BaseException | None) -> None:
    """The tensors of work that has failed would live on in its traceback, and take the weights' room."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
