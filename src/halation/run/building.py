"""From a config to a trainer that is ready for its first step. Nothing is written on the way."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from halation.callbacks.base import Callback
from halation.data.costs import check_costs
from halation.data.dataset import Dataset
from halation.data.facts import gather_facts
from halation.device_memory import release_cached
from halation.errors import HalationError
from halation.models.denoiser import Denoiser
from halation.models.lora import forget_init
from halation.models.materialize import Placement, materialize, starting_weights
from halation.models.weights import allocate
from halation.parallel.layout import lay_out
from halation.parallel.world import World
from halation.run.budget import training_budget
from halation.run.config import Config
from halation.run.data import RunData, check_sources
from halation.run.feed import Feed
from halation.run.identity import objective_identity, run_identity, text_identity
from halation.run.model import build_model, build_objective, build_tokenizer
from halation.run.pretrained import check_latents, open_pipeline
from halation.run.revisions import Resumption, sample_order
from halation.training.checkpoints import Checkpoint
from halation.training.run_folder import RunFolder
from halation.training.state import TrainState, is_saved_whole, saved_facts
from halation.training.trainer import Trainer

_EARLY_HOOKS = ("check", "on_optimizer_init_end", "on_load_checkpoint_start", "on_load_checkpoint_end")


class BuiltRun:
    def __init__(
        self,
        config: Config,
        run: RunFolder,
        checkpoint: Checkpoint | None,
        callbacks: Sequence[Callback],
        world: World,
        settle: Callable[[Config, Dataset, World], Config],
    ) -> None:
        """`settle` makes the choices that depend on the data and the devices, for the models alone."""
        self._config, self._checkpoint, self._callbacks = config, checkpoint, callbacks
        pipeline = open_pipeline(config)  # first, because the tokenizer usually comes from it
        tokenizer = build_tokenizer(config)
        sources = check_sources(config, tokenizer)  # before the scan, which may be long
        if pipeline:
            check_latents(pipeline, config, tokenizer)
        self.layout = layout = lay_out(config.parallel, world, tokenizer.device)
        self.data = RunData(config, run, checkpoint, world, sources)
        dataset = self.data.dataset
        resumption = checkpoint and Resumption(config, dataset, checkpoint)
        order = resumption.order() if resumption else sample_order(config, dataset)
        # The weights were learnt with the first data's facts, such as the scale of its actions.
        facts = (
            saved_facts(checkpoint) if checkpoint and order.revision.number else gather_facts(dataset, order.training)
        )
        model = build_model(settle(config, dataset, world), facts, tokenizer)
        objective = build_objective(config, model)
        identity = run_identity(config, tokenizer, dataset, order) | config.model.base_identity()
        identity |= text_identity(model) | objective_identity(config, objective)
        check_ranks_agree(identity, world)
        if resumption:
            resumption.check(identity, order, tells=world.rank == 0)
        self.feed = feed = Feed(config, dataset, order, objective, layout)
        needs = config.model.data_needs()
        one_shape = (
            needs.condition == "classes"
            and not needs.video
            and len({size for each in sources for size in each.framing.buckets}) == 1
        )
        for each in objective.models.values():
            if each is not model:
                check_costs(dataset, each.cost, every=not self.data.is_indexed)
            materialize(each, Placement(layout, True, config.trainer.compile, one_shape), self._fill)
        model.start_ema(config.ema)
        tokenizer.memory_budget = training_budget(config, checkpoint, feed, objective, world)
        for callback in callbacks:
            callback.config = config
            callback.check(model)
        self.state = state = TrainState(objective, identity, config.model_dump(mode="json"), order.revision)
        timeout_s = config.parallel.timeout_s
        self.trainer = Trainer(config.trainer, state, feed.batches, feed.encoder, layout, run, callbacks, timeout_s)
        self.trainer.config, hooks = config, self.trainer.hooks
        hooks("on_optimizer_init_start")
        state.start_optimizers(config.optimizer)
        hooks("on_optimizer_init_end")
        hooks("on_load_checkpoint_start", model)
        if checkpoint:
            state.restore(checkpoint)
        path = str(checkpoint.path) if checkpoint else None
        hooks("on_load_checkpoint_end", model, iteration=state.iteration, checkpoint_path=path)

    @contextmanager
    def without_weights(self) -> Iterator[None]:
        """Before the first step the weights can be read again, so a text encoder need not fit beside them.

        They stay if a user's code has seen them, since it may have kept or changed them.
        """
        users = (callback for callback in self._callbacks for hook in _EARLY_HOOKS if _is_users(callback, hook))
        state, model = self.state, self.state.model
        if any(users) or len(state.objective.models) > 1:
            yield
            return
        state.optimizers.clear()
        model.ema = None
        allocate(model.network, torch.device("meta"))
        release_cached(model.device)
        yield
        allocate(model.network, model.device)
        self._fill(model)
        model.start_ema(self._config.ema)
        state.start_optimizers(self._config.optimizer)
        if self._checkpoint:
            state.restore(self._checkpoint)

    def _fill(self, model: Denoiser) -> None:
        """What the checkpoint holds is left for it to fill."""
        if self._checkpoint and not model.is_frozen:
            forget_init(model)
        if not (self._checkpoint and is_saved_whole(model)):
            starting_weights(self._config.job.seed)(model)


def check_ranks_agree(settings: dict[str, Any], world: World) -> None:
    first, *others = world.gather(settings)
    for rank, theirs in enumerate(others, 1):
        if key := next((key for key in first | theirs if first.get(key) != theirs.get(key)), None):
            raise HalationError(
                f"{key} is {first.get(key)} on rank 0, but {theirs.get(key)} on rank {rank}; they must agree"
            )


def _is_users(callback: Callback, hook: str) -> bool:
    return not getattr(callback, hook).__module__.startswith("halation.")
