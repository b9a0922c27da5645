"""Train, or resume."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from halation import files
from halation.data import summary
from halation.data.dataset import Dataset
from halation.data.facts import gather_facts
from halation.data.order import SampleOrder
from halation.data.resuming import changes
from halation.device_memory import release_cached
from halation.devices import dtype_name
from halation.errors import HalationError
from halation.jobs.budget import training_budget
from halation.jobs.callbacks import build_callbacks
from halation.jobs.config import SOURCE_KEYS, ConfigSource, load_config, to_yaml
from halation.jobs.exhaustion import explaining_exhaustion
from halation.jobs.feed import Feed, check_framing, open_data, sample_order
from halation.jobs.first_format import CONTENTS_KEY, contents_then
from halation.jobs.identity import base_identity, run_identity, text_identity
from halation.jobs.model import build_model, build_tokenizer, prepare_for_training
from halation.jobs.pretrained import check_latents, open_pipeline
from halation.models.base import DiffusionModel
from halation.models.ema import EMA
from halation.parallel.layout import Layout, check_fit, lay_out
from halation.parallel.sharding import fill
from halation.parallel.world import World, joined
from halation.training.checkpoints import Checkpoint, Checkpoints
from halation.training.config import Config
from halation.training.hooks import Callback
from halation.training.loggers import JsonLines, Logger, TensorBoard, Terminal, Wandb, has_logged
from halation.training.optimizer import Optimizer
from halation.training.report import Report
from halation.training.run_folder import RunFolder
from halation.training.state import TrainState, check_same_run
from halation.training.trainer import Trainer

_NOTES_SHOWN = 5
_LESS_MEMORY = (
    "Raise trainer.grad_accum_iter, set model.activation_checkpointing.mode, or lower tokenizer.memory_budget_gib; "
    "none of them changes the losses beyond rounding."
)

log = logging.getLogger(__name__)


def train(config_or_path: ConfigSource, overrides: Iterable[str] = (), callbacks: Iterable[Callback] = ()) -> Path:
    """Run a YAML file or a mapping of its shape, resuming from its newest checkpoint. Returns the run folder.

    `callbacks` run after those in the config. All input is checked before anything in the run folder changes.
    Under torchrun, or in a process group of the caller's, every rank must make the call.
    """
    config = load_config(config_or_path, overrides)
    config.loggers.check_installed()
    hooks = [*build_callbacks(config.callbacks), *([callbacks] if isinstance(callbacks, Callback) else callbacks)]
    run = RunFolder(Path(config.job.path_local))
    with joined(config.parallel.timeout_s) as world, explaining_exhaustion(_LESS_MEMORY), ExitStack() as stack:
        _check_ranks_agree(_shared_settings(config), world)
        check_fit(config.parallel, world.size, config.data.global_batch_size, config.trainer.grad_accum_iter)
        leads = world.rank == 0
        if locked := leads and run.path.is_dir():
            stack.enter_context(run.locked())  # before this process takes memory that the holder needs
        checkpoints = Checkpoints(run.checkpoints, world)
        checkpoint = checkpoints.latest()
        state, feed, layout = _build(config, run, checkpoint, hooks, world)
        world.barrier()
        if leads and not locked:
            stack.enter_context(run.locked())
            if checkpoints.steps():
                raise HalationError(f"another process has begun a run in {run.path}; the same command resumes it")
        run_id = _claim(run, world)
        validate_first = world.gather(leads and _lacks_validation(config, run, feed, state.iteration))[0]
        if checkpoint and state.iteration >= config.trainer.max_iter:
            if leads:
                log.warning("%s is already at step %d; raise trainer.max_iter to go on.", run.path, state.iteration)
                checkpoints.prune(config.trainer.keep_last)
            if not validate_first:
                return run.path
        if leads:
            checkpoints.rewind(state.iteration)
            _record(config, run, feed.batches.dataset)
            _announce(state, feed.batches.order, layout)
        make_room = partial(_without_weights, state, config, checkpoint)
        feed.encode_ahead(run, nullcontext if any(map(_may_hold_weights, hooks)) else make_room)
        loggers = _loggers(config, run, run_id, state.iteration) if leads else ()
        opened = [stack.enter_context(closing(logger)) for logger in loggers]
        Trainer(config, state, feed.batches, feed.encoder, layout, run, hooks, opened).train(validate_first)
    return run.path


def _build(
    config: Config, run: RunFolder, checkpoint: Checkpoint | None, hooks: list[Callback], world: World
) -> tuple[TrainState, Feed, Layout]:
    pipeline = open_pipeline(config)  # first, because the tokenizer usually comes from it
    tokenizer = build_tokenizer(config)
    check_framing(config, tokenizer)  # before the scan, which may be long
    if pipeline:
        check_latents(pipeline, tokenizer, config.tokenizer.path)
    layout = lay_out(config.parallel, world, tokenizer.device)
    dataset = open_data(config, run, checkpoint, world)
    order = sample_order(config, dataset)
    identity, facts = run_identity(config, tokenizer, dataset, order), gather_facts(dataset, order.training)
    model = build_model(config, facts, tokenizer)
    identity |= base_identity(config) | text_identity(model)
    _check_ranks_agree(identity, world)
    if checkpoint:
        is_first_format = CONTENTS_KEY in checkpoint.record["identity"]
        contents = {CONTENTS_KEY: contents_then(dataset)} if is_first_format else {}
        check_same_run(checkpoint, identity | contents, lambda: changes(dataset.samples, dataset.scan))
    feed = Feed(config, dataset, order, model, layout)
    prepare_for_training(model, config, layout)
    optimizer = _allocate(model, config, checkpoint)
    tokenizer.memory_budget = training_budget(config, checkpoint, feed, model, world)
    _check_hooks(hooks, config, model)
    state = TrainState(model, optimizer, identity, config.model_dump(mode="json"), facts, config.trains_adapters)
    if checkpoint:
        state.restore(checkpoint)
    return state, feed, layout


def _allocate(model: DiffusionModel, config: Config, checkpoint: Checkpoint | None) -> Optimizer:
    """What the checkpoint holds is left for it to fill."""
    model.network.to_empty(device=model.device)
    if not checkpoint or config.trains_adapters:
        fill(model.network, model.initial_weights(config.job.seed))
    model.ema = EMA(model.network, config.ema) if config.ema.enabled else None
    return Optimizer(model.network, config.optimizer)


@contextmanager
def _without_weights(state: TrainState, config: Config, checkpoint: Checkpoint | None) -> Iterator[None]:
    """Before the first step the weights can be read again, so a text encoder need not fit beside them.

    They have been loaded once already, because they and the callbacks are checked before anything is written.
    """
    model = state.model
    del state.optimizer
    model.ema = None
    model.network.to_empty(device="meta")
    release_cached(model.device)
    yield
    state.optimizer = _allocate(model, config, checkpoint)
    if checkpoint:
        state.restore(checkpoint)


def _may_hold_weights(hook: Callback) -> bool:
    """A user's `check` has seen the weights, and may have kept or changed them."""
    return not type(hook).check.__module__.startswith("halation.")


def _lacks_validation(config: Config, run: RunFolder, feed: Feed, step: int) -> bool:
    """A step is saved before it is validated, so a run may have ended between the two."""
    settings = config.trainer
    is_due = 0 < step <= settings.max_iter and settings.is_due(settings.validation_iter, step)
    return is_due and len(feed.batches.order.held_out) > 0 and not has_logged(run.metrics, step, "val/loss")


def _shared_settings(config: Config) -> dict[str, Any]:
    """All but the sources that each node may keep a copy of."""
    values = config.model_dump(mode="json")
    settings = {f"{section}.{key}": value for section in values for key, value in values[section].items()}
    return {key: value for key, value in settings.items() if key not in ("data.path", "data.num_workers", *SOURCE_KEYS)}


def _check_ranks_agree(settings: dict[str, Any], world: World) -> None:
    first, *others = world.gather(settings)
    for rank, theirs in enumerate(others, 1):
        if key := next((key for key in first | theirs if first.get(key) != theirs.get(key)), None):
            raise HalationError(
                f"{key} is {first.get(key)} on rank 0, but {theirs.get(key)} on rank {rank}; they must agree"
            )


def _check_hooks(hooks: list[Callback], config: Config, model: DiffusionModel) -> None:
    for hook in hooks:
        if not isinstance(hook, Callback):
            raise HalationError(f"{hook!r} is not an instance of halation.callbacks.Callback")
        hook.config = config
        hook.check(model)


def _claim(run: RunFolder, world: World) -> str:
    run_id = world.gather(run.claim() if world.rank == 0 else "")[0]
    if world.rank and not run.appears():
        raise HalationError(f"rank {world.rank} does not see {run.path}; job.path_local must be on a shared disk")
    return run_id


def _record(config: Config, run: RunFolder, dataset: Dataset) -> None:
    files.write_text(run.config, to_yaml(config))
    dataset.save_scan(run.scan)
    if dataset.skipped or run.skipped.exists():
        files.write_text(run.skipped, "".join(f"{path}: {reason}\n" for path, reason in dataset.skipped))
    has_faults = dataset.skipped or summary.notices(dataset)
    log.log(logging.WARNING if has_faults else logging.INFO, "%s", summary.describe(dataset, _NOTES_SHOWN))


def _announce(state: TrainState, order: SampleOrder, layout: Layout) -> None:
    model, ranks = state.model, layout.world.size
    log.info(
        "Training %.2fM parameters in %s on %s, with %d samples and %d more held out.",
        sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad) / 1e6,
        dtype_name(model.precision),
        model.device,
        len(order.training),
        len(order.held_out),
    )
    if ranks > 1:
        sizes = layout.data_ranks, layout.sequence.size, layout.shards
        log.info("%d ranks: %d of data by %d of sequence, with the weights in %d shards.", ranks, *sizes)
    if state.iteration:
        log.info("Resuming from step %d.", state.iteration)


def _loggers(config: Config, run: RunFolder, run_id: str, step: int) -> Iterable[Logger]:
    yield JsonLines(run.metrics, step)
    yield Terminal()
    yield Report(run)
    if config.loggers.tensorboard.enabled:
        yield TensorBoard(run.path / "tensorboard", step)
    if config.loggers.wandb.enabled:
        yield Wandb(config.loggers.wandb, run.path, run_id, config.model_dump(mode="json"))
