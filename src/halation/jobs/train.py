"""Train, or resume."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch

from halation import files
from halation.data.batches import Batches
from halation.data.layouts import open_dataset
from halation.devices import dtype_name, require_compiler
from halation.errors import HalationError, first_line
from halation.jobs.callbacks import build_callbacks
from halation.jobs.config import ConfigSource, load_config, to_yaml
from halation.jobs.model import build_model
from halation.models.base import DiffusionModel
from halation.models.checkpointing import checkpoint_blocks
from halation.models.dit import DiTModel
from halation.models.ema import EMA
from halation.training.checkpoints import Checkpoints
from halation.training.config import Config
from halation.training.hooks import Callback
from halation.training.loggers import JsonLines, Logger, TensorBoard, Terminal, Wandb
from halation.training.optimizer import Optimizer
from halation.training.run_folder import RunFolder
from halation.training.state import CLASSES_KEY, TOKENIZER_KEY, TrainState
from halation.training.trainer import Trainer

_CLASSES_SHOWN = 10

log = logging.getLogger(__name__)


def train(config_or_path: ConfigSource, overrides: Iterable[str] = (), callbacks: Iterable[Callback] = ()) -> Path:
    """Run a YAML file or a mapping of its shape, resuming from its newest checkpoint. Returns the run folder.

    `callbacks` run after those in the config. All input is checked before anything in the run folder changes.
    """
    config = load_config(config_or_path, overrides)
    _check_supported(config)
    hooks = [*build_callbacks(config.callbacks), *([callbacks] if isinstance(callbacks, Callback) else callbacks)]
    run = RunFolder(Path(config.job.path_local))
    with _explaining_exhaustion(), ExitStack() as stack:
        if existed := run.path.is_dir():
            stack.enter_context(run.locked())  # before this process takes memory that the holder needs
        state, batches = _build(config, hooks)
        if not existed:
            stack.enter_context(run.locked())
        checkpoints = Checkpoints(run.checkpoints)
        if checkpoint := checkpoints.latest():
            state.restore(checkpoint)
            log.info("Resuming from step %d.", state.iteration)
        run_id = run.claim()
        if state.iteration >= config.trainer.max_iter:
            log.warning("%s is already at step %d; raise trainer.max_iter to go on.", run.path, state.iteration)
            checkpoints.prune(config.trainer.keep_last)
            return run.path
        checkpoints.rewind(state.iteration)
        files.write_text(run.config, to_yaml(config))
        if batches.dataset.skipped or run.skipped.exists():
            files.write_text(run.skipped, "".join(f"{reason}\n" for reason in batches.dataset.skipped))
        _announce(state.model, batches)
        loggers = [stack.enter_context(closing(logger)) for logger in _loggers(config, run, run_id, state.iteration)]
        Trainer(config, state, batches, run, hooks, loggers).train()
    return run.path


def _build(config: Config, hooks: list[Callback]) -> tuple[TrainState, Batches]:
    dataset = open_dataset(Path(config.data.path), by_class=True)
    model = _prepare(build_model(config, len(dataset.class_names)), config)
    batches = Batches(dataset, config.data, config.job.seed, config.trainer.grad_accum_iter, model.device)
    for hook in hooks:
        if not isinstance(hook, Callback):
            raise HalationError(f"{hook!r} is not an instance of halation.callbacks.Callback")
        hook.config = config
        hook.check(model)
    optimizer = Optimizer(model.network, config.optimizer)
    return TrainState(model, optimizer, _identity(config, model, batches), config.model_dump(mode="json")), batches


@contextmanager
def _explaining_exhaustion() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        cause = first_line(error)
        if "DataLoader worker" in cause:
            raise HalationError(f"{cause}\nMemory or /dev/shm may have run out; lower data.num_workers.") from error
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in cause:
            raise HalationError(
                f"out of memory: {cause}\nRaise trainer.grad_accum_iter, or set model.activation_checkpointing.mode; "
                "neither changes the losses."
            ) from error
        raise


def _check_supported(config: Config) -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise HalationError("training runs on one device; start it without torchrun")
    if config.data.frames != 1:
        raise HalationError(f"data.frames is {config.data.frames}, but a DiT trains on pictures; set it to 1")
    config.loggers.check_installed()


def _prepare(model: DiTModel, config: Config) -> DiTModel:
    blocks = list(model.network.get_submodule("blocks").children())
    checkpoint_blocks(blocks, config.model.activation_checkpointing)
    if config.trainer.compile:
        require_compiler(model.device, "trainer.compile")
        for block in blocks:
            block.compile(dynamic=False)  # They share one graph, so depth adds no compile time.
    if config.ema.enabled:
        model.ema = EMA(model.network, config.ema)
    return model


def _identity(config: Config, model: DiTModel, batches: Batches) -> dict[str, Any]:
    """What fixes the meaning of the weights and the order of the samples. Paths may change; their contents may not."""
    return {
        "job.seed": config.job.seed,
        "model.kind": config.model.kind,
        **{f"model.{name}": size for name, size in config.model.sizes.items()},
        "model.shift": config.model.shift,
        "model.class_dropout": config.model.class_dropout,
        "ema.enabled": config.ema.enabled,
        TOKENIZER_KEY: model.tokenizer.fingerprint,
        "data.size": str(config.data.size),
        "data.frames": config.data.frames,
        "data.global_batch_size": config.data.global_batch_size,
        "data.held_out": len(batches.order.held_out),
        CLASSES_KEY: batches.dataset.class_names,
        "data.path (samples)": len(batches.dataset),
        "data.path (contents)": batches.dataset.fingerprint,
    }


def _announce(model: DiffusionModel, batches: Batches) -> None:
    names = batches.dataset.class_names
    log.info(
        "Training %.2fM parameters in %s on %s, with %d samples of %d classes and %d more held out.",
        sum(parameter.numel() for parameter in model.parameters()) / 1e6,
        dtype_name(model.precision),
        model.device,
        len(batches.order.training),
        len(names),
        len(batches.order.held_out),
    )
    shown = ", ".join(f"{index}={name}" for index, name in enumerate(names[:_CLASSES_SHOWN]))
    log.info("Class ids: %s%s", shown, ", ..." if len(names) > _CLASSES_SHOWN else "")


def _loggers(config: Config, run: RunFolder, run_id: str, step: int) -> Iterable[Logger]:
    yield JsonLines(run.metrics, step)
    yield Terminal()
    if config.loggers.tensorboard.enabled:
        yield TensorBoard(run.path / "tensorboard", step)
    if config.loggers.wandb.enabled:
        yield Wandb(config.loggers.wandb, run.path, run_id, config.model_dump(mode="json"))
