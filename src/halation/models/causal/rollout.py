"""Generate a clip's blocks one after another, each from the cache of those before it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from halation.flops import Work
from halation.models.causal.model import BlockCausalModel
from halation.models.recipe import Recipe
from halation.models.solvers import SOLVERS, renoise_sample, unipc_sample
from halation.models.tokens import Inputs, Tokens


class Rollout:
    """Its methods take a block's inputs and, for guidance, the same with the negative prompt. Each has a cache."""

    def __init__(self, model: BlockCausalModel, recipe: Recipe) -> None:
        self._model, self._recipe, self._caches = model, recipe, [model.new_cache(), model.new_cache()]
        self.work = Work()

    def denoise(self, branches: Sequence[Inputs], noise: Callable[[int], Tokens], stop: int | None = None) -> Tokens:
        """Return the next block. `noise` gives that of each step, and only `renoise` asks for more than the first.

        With `stop`, the result is the estimate after so many steps, and the last of them alone takes gradients.
        """
        recipe, block, wants_gradients, taken = self._recipe, branches[0], torch.is_grad_enabled(), 0

        def drawn(step: int) -> Tokens:
            return {name: x.where(block.loss_mask[name], block.clean[name]) for name, x in noise(step).items()}

        def velocity(x: Tokens, sigma: float) -> Tokens:
            nonlocal taken
            taken += 1
            with torch.set_grad_enabled(wants_gradients and taken == stop):
                found = [self._model.step(each, x, sigma, cache) for each, cache in self._paired(branches)]
            self.work = sum((replace(each.work, tokens=0) for each in found), self.work)
            mixed, *against = (each.velocity for each in found)
            for negative in against:
                mixed = {name: negative[name].lerp(value, recipe.cfg_scale) for name, value in mixed.items()}
            return {name: value * block.loss_mask[name] for name, value in mixed.items()}

        if recipe.solver == "renoise":
            return renoise_sample(velocity, drawn, recipe.num_steps, self._model.shift, stop)
        if stop:
            return unipc_sample(velocity, drawn(0), recipe.num_steps, self._model.shift, stop)
        return SOLVERS[recipe.solver](velocity, drawn(0), recipe.num_steps, self._model.shift)

    @torch.no_grad()
    def remember(self, branches: Sequence[Inputs], block: Tokens) -> None:
        for inputs, cache in self._paired(branches):
            self.work += self._model.remember(inputs, {name: x.detach() for name, x in block.items()}, cache)

    def _paired(self, branches: Sequence[Inputs]) -> list[tuple[Inputs, object]]:
        return list(zip(branches, self._caches, strict=False))
