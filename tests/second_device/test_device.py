"""The second device itself, since the other tests are only as strict as it is."""

import math

import pytest
import torch
import torch.nn.functional as F
from second_device.device import NAME, module
from second_device.device.memory import limited_to
from second_device.device.stream import stream
from torch.utils.data import DataLoader


def waits_in(code):
    names = {"torch": torch, "F": F, "DataLoader": DataLoader, "module": module, "device": NAME}
    names |= {"x": torch.arange(4.0, device=NAME), "index": torch.arange(2, device=NAME), "host": torch.ones(4)}
    stream.waits.clear()
    exec(code, names)
    return len(stream.waits)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("x + host", "same device"),
        ("torch.cat([x, host])", "same device"),
        ("torch.stack([x[0], host[0]])", "same device"),
        ("host[0].add_(x[0])", "same device"),
        ("x.index_select(0, torch.arange(2))", "same device"),
        ("host[index]", "same device"),
        ("x.numpy()", "numpy"),
        ("x.normal_(generator=torch.Generator())", "generator"),
        ("x.pin_memory()", "pinned"),
    ],
)
def test_it_refuses_what_cuda_refuses(second, code, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        second(waits_in, code)


@pytest.mark.parametrize(
    "code",
    [
        *("x[0].item()", "float(x[0])", "bool(x[0])", "x.tolist()", "x.equal(x)", "x.cpu()", "module.synchronize()"),
        *("x.nonzero()", "x[x > 1]", "x.unique()", "x[:2].repeat_interleave(index)", "x[[0, 1]]", "x[torch.arange(2)]"),
        *("torch.tensor(1, device=device)", "host.pin_memory().to(device)", "host.to(device, non_blocking=True)"),
        "host.copy_(x, non_blocking=True)",
        "F.grouped_mm(x.repeat(4, 1), x.repeat(1, 4, 1), offs=index[1:].int() * 4)",
    ],
)
def test_it_counts_a_wait(second, code):
    assert second(waits_in, code) == 1


@pytest.mark.parametrize(
    "code",
    [
        *("x * host[0]", "host[0] * x", "x[index]", "x[x > 1] = 0", "x.repeat_interleave(2)"),
        *("x.to('cpu', non_blocking=True)", "torch.ones(4, pin_memory=True).to(device, non_blocking=True)"),
        "next(iter(DataLoader([host], pin_memory=True))).to(device, non_blocking=True)",
    ],
)
def test_it_counts_no_wait(second, code):
    assert second(waits_in, code) == 0


def read_back(steps_later):
    stream.waits.clear()
    stream.step = 1
    copy, event = torch.full((), 7.0, device=NAME).to("cpu", non_blocking=True), module.Event()
    event.record()
    is_done, early = event.query(), float(copy)
    stream.step += steps_later
    event.synchronize()
    stream.step = None
    return is_done, math.isnan(early), float(copy), len(stream.waits)


def test_a_copy_arrives_with_its_event_and_only_that_of_an_earlier_step_is_free(second):
    assert second(read_back, 0) == (False, True, 7, 1)
    assert second(read_back, 1) == (False, True, 7, 0)


def bytes_counted():
    before = module.memory_allocated()
    module.reset_peak_memory_stats()
    with limited_to(before + 1000):
        view = torch.zeros(200, device=NAME)[:1]
        held, free = module.memory_allocated() - before, module.mem_get_info()[0]
        with pytest.raises(torch.OutOfMemoryError):
            torch.zeros(51, device=NAME)
    del view
    return held, free, module.memory_allocated() - before, module.max_memory_allocated() - before


def test_it_counts_bytes_until_the_last_view_goes(second):
    assert second(bytes_counted) == (800, 200, 0, 800)


def fused_steps(kind):
    weight = torch.ones(2, 2, device=NAME, requires_grad=True)
    optimizer, moved = kind([weight], lr=0.1, fused=True), []
    for found in (1.0, 0.0):
        with torch.autocast(NAME, torch.bfloat16):
            product = F.linear(weight, weight)
            loss = product.sum()
        loss.backward()
        optimizer.found_inf = torch.full((), found, device=NAME)
        optimizer.step()
        moved.append(bool((weight != 1).all()))
    return product.dtype, loss.dtype, moved


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_autocast_and_a_skipped_update(second, kind):
    assert second(fused_steps, kind) == (torch.bfloat16, torch.float32, [False, True])
