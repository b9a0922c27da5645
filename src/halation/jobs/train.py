"""Train, or resume."""

import logging
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from halation import files
from halation.callbacks.base import Callback
from halation.data.order import SampleOrder
from halation.devices import dtype_name
from halation.errors import HalationError
from halation.parallel.layout import Layout, check_fit
from halation.parallel.world import World, joined
from halation.plan.planning import settle_checkpointing
from halation.report import Report
from halation.run.building import BuiltRun, check_ranks_agree
from halation.run.callbacks import build_callbacks
from halation.run.config import Config
from halation.run.feed import Feed
from halation.run.model import choose_objective
from halation.run.out_of_memory import explaining_out_of_memory
from halation.run.reading import ConfigSource, change_data_paths, load_config, sources_in, to_yaml
from halation.run.settling import settled
from halation.training.checkpoints import Checkpoints
from halation.training.hooks import check_callbacks
from halation.training.loggers import JsonLines, Logger, TensorBoard, Terminal, Wandb
from halation.training.metric_rows import has_logged
from halation.training.run_folder import RunFolder
from halation.training.state import TrainState

_LESS_MEMORY = (
    "Raise trainer.grad_accum_iter, set model.activation_checkpointing.mode=full, or lower "
    "tokenizer.memory_budget_gib; none of them changes the losses beyond rounding. Or else lower data.size, "
    "data.frames or data.global_batch_size."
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
    check_callbacks(hooks)
    choose_objective(config)  # A mistake is found before the data is scanned.
    run = RunFolder(Path(config.job.path_local))
    with joined(config.parallel.timeout_s) as world, explaining_out_of_memory(_LESS_MEMORY), ExitStack() as stack:
        check_ranks_agree(_shared_settings(config), world)
        check_fit(config.parallel, world.size, config.data.global_batch_size, config.trainer.grad_accum_iter)
        leads = world.rank == 0
        if locked := leads and run.path.is_dir():
            stack.enter_context(run.locked())  # before this process takes memory that the holder needs
        checkpoints = Checkpoints(run.checkpoints, world)
        checkpoint = checkpoints.latest()
        config = settled(config, run, checkpoint, world)
        built = BuiltRun(config, run, checkpoint, hooks, world, settle_checkpointing)
        state, feed = built.state, built.feed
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
                built.trainer.hooks("on_app_end")
                return run.path
        if leads:
            checkpoints.rewind(state.iteration)
            files.remove_abandoned(run.path)
            files.write_text(run.config, to_yaml(config))
        built.data.record(state.revision.number)
        if leads:
            _announce(state, feed.batches.order, built.layout)
        feed.encode_ahead(state.objective.models.values(), run, built.without_weights)
        loggers = _loggers(config, run, run_id, state.iteration) if leads else ()
        built.trainer.train([stack.enter_context(logger) for logger in loggers], validate_first)
    return run.path


def _lacks_validation(config: Config, run: RunFolder, feed: Feed, step: int) -> bool:
    """A step is saved before it is validated, so a run may have ended between the two."""
    settings = config.trainer
    is_due = 0 < step <= settings.max_iter and settings.is_due(settings.validation_iter, step)
    return is_due and len(feed.batches.order.held_out) > 0 and not has_logged(run.metrics, step, "val/loss")


def _shared_settings(config: Config) -> dict[str, Any]:
    """All but the sources that each node may keep a copy of."""
    values = config.model_dump(mode="json")
    for section, key in (*sources_in(values), (values["data"], "num_workers"), (values["objective"], "teacher")):
        section.pop(key, None)
    change_data_paths(values["data"], lambda _: "a path")
    return {f"{section}.{key}": value for section in values for key, value in values[section].items()}


def _claim(run: RunFolder, world: World) -> str:
    run_id = world.gather(run.claim() if world.rank == 0 else "")[0]
    if world.rank and not run.appears():
        raise HalationError(f"rank {world.rank} does not see {run.path}; job.path_local must be on a shared disk")
    return run_id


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
