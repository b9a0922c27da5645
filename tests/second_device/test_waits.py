"""A step that does not log never makes the host wait for the device."""

import warnings
from collections import Counter
from contextlib import ExitStack

import pytest
import torch
from builders import metric
from second_device.child import here
from second_device.commands import MFU
from second_device.device.stream import place_in_source, stream

import halation
from halation.callbacks import Callback

# The first step sets up, and the last one logs and saves.
_STEPS, _WATCHED = 5, range(2, 5)
_QUIET = [f"trainer.max_iter={_STEPS}", "trainer.logging_iter=100", "trainer.validation_iter=0"]
_QUIET += ["trainer.precision=bfloat16"]


class Watch(Callback):
    """Tells the second device which step it is in, from the end of one step to the end of the next."""

    def on_training_step_end(self, model, data_batch, output_batch, loss, iteration):
        stream.step = iteration + 1


class WatchCuda(Callback):
    """PyTorch warns of each call that waits for a stream, but not of `synchronize` or of a wait for an event."""

    def on_training_step_end(self, model, data_batch, output_batch, loss, iteration):
        stream.step = iteration + 1
        torch.cuda.set_sync_debug_mode("warn" if stream.step in _WATCHED else "default")


class ReadsTheLoss(Callback):
    def on_training_step_batch_end(self, model, data_batch, output_batch, loss, iteration):
        loss.item()


def note_warning(message, *_):
    if "called a synchronizing" in str(message):
        stream.waits.append((stream.step, str(message), place_in_source()))


def waits_in_quiet_steps(config, overrides, reads_the_loss):
    callbacks = [ReadsTheLoss()] * reads_the_loss
    stream.waits.clear()
    with ExitStack() as stack:
        stack.callback(setattr, stream, "step", None)
        if is_cuda := torch.cuda.is_available():
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
            stack.enter_context(warnings.catch_warnings(action="always"))
            warnings.showwarning = note_warning
        run = halation.train(config, [*_QUIET, *overrides], [*callbacks, WatchCuda() if is_cuda else Watch()])
    assert list(metric(run, "train/loss")) == [_STEPS] and not metric(run, "train/skipped_steps")
    return Counter(f"{place}: {cause}" for step, cause, place in stream.waits if step in _WATCHED)


@pytest.fixture(params=["second", pytest.param("cuda", marks=pytest.mark.gpu)])
def waits(request, config_of, run):
    call = request.getfixturevalue("second") if request.param == "second" else here

    def waits(family, *overrides, reads_the_loss=False):
        config = config_of(family)
        if request.param == "cuda":
            config["tokenizer"]["dtype"] = "bfloat16"
        return call(waits_in_quiet_steps, config, [f"job.path_local={run}", *overrides], reads_the_loss)

    return waits


def test_no_wait(waits, family):
    assert not (found := waits(family)), "\n".join(found)


@pytest.mark.parametrize(
    ("family", "mode"), [("dit", "full"), ("mot_sound_experts", "selective"), ("wan21_lora", "full")]
)
def test_no_wait_with_mfu_accumulation_checkpointing_and_a_cache(waits, family, mode, tmp_path):
    extras = [MFU % 100, "trainer.grad_accum_iter=2", f"model.activation_checkpointing.mode={mode}"]
    assert not (found := waits(family, *extras, f"data.cache={tmp_path / 'cache'}")), "\n".join(found)


def test_one_item_that_is_put_back_is_found(waits):
    ((place, count),) = waits("dit", reads_the_loss=True).items()
    assert place.startswith("halation/training/") and count == len(_WATCHED)
