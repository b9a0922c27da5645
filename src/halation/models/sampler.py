"""The sampler of every family: a solver's steps, with classifier-free guidance."""

from typing import Any

import torch
from torch import Tensor

from halation.data.batch import Batch
from halation.data.rng import SampleRNG, starting_noise
from halation.models.denoiser import Denoiser
from halation.models.offload import release_checkpoints
from halation.models.parking import making_room
from halation.models.recipe import Recipe
from halation.models.solvers import SOLVERS
from halation.models.tokens import Inputs, Tokens


def sample(model: Denoiser, batch: Batch, latents: Tensor, recipe: Recipe, room: int = 0) -> Tokens:
    """Generate what the loss mask marks, from the noise of the batch's seeds. `latents` holds any given frames.

    Every rank of a sharded model must make the same call. `room` is the bytes that `prepare` needs to encode.
    """

    def prepared(*against: bool) -> tuple[Inputs, SampleRNG]:
        """Prepare one copy of the batch for each flag, which says whether guidance leads away from that copy."""
        copies: Any = {key: _repeated(values, len(against)) for key, values in batch.items()}
        clips, flags = _repeated(latents, len(against)), [flag for flag in against for _ in latents]
        if negative := recipe.negative_prompt:
            copies["captions"] = [
                negative if flag else own for flag, own in zip(flags, copies["captions"], strict=True)
            ]
            copies["negated"] = flags
        rng = starting_noise(copies["seeds"], model.chances, model.noise_lengths(copies, clips)).to(model.device)
        rng = rng._replace(dropped=[flag and not negative for flag in flags])
        return model.prepare(copies, clips, rng), rng

    def guided(x: Tokens, sigma: float) -> Tokens:
        level = round(sigma, 7)  # float32 would put 0.9 just below a boundary of 0.9.
        model.choose_expert(level)
        found: list[Tokens] = []
        for branch in branches:
            copies = len(branch.shapes) // len(latents)
            noisy = {name: value.repeat(copies, 1) for name, value in x.items()}
            velocity = model.predict(
                branch, noisy, torch.full([len(branch.shapes)], sigma, device=model.device)
            ).velocity
            found += [{name: velocity[name].tensor_split(copies)[copy] for name in x} for copy in range(copies)]
        scale = low_scale if level < (model.boundary or 0) else recipe.cfg_scale
        mixed = {name: found[-1][name] + scale * (found[0][name] - found[-1][name]) for name in x}
        return {name: value * masks[name] for name, value in mixed.items()}

    low_scale = recipe.cfg_scale if recipe.low_noise_cfg_scale is None else recipe.low_noise_cfg_scale
    release_checkpoints(model.network)  # The host may have to hold another expert, and then the blocks.
    with model.sampling():
        is_guided = recipe.cfg_scale != 1 or low_scale != 1
        together = 2 if is_guided and model.batches_guidance(latents) else 1
        with making_room(model, room):
            inputs, rng = prepared(*(False, True)[:together])
            branches = [inputs, prepared(True)[0]] if is_guided and together == 1 else [inputs]
        noise, masks, given = (
            {name: value.tensor_split(together)[0] for name, value in tokens.items()}
            for tokens in (model.noise(inputs, rng), inputs.loss_mask, inputs.clean)
        )
        start = {name: noise[name].where(masks[name], clean) for name, clean in given.items()}
        shift = inputs.shift[0] if isinstance(inputs.shift, Tensor) else inputs.shift  # The samples have one size.
        return SOLVERS[recipe.solver](guided, start, recipe.num_steps, float(shift))


def _repeated(values: Any, copies: int) -> Any:
    if isinstance(values, dict):
        return {name: _repeated(each, copies) for name, each in values.items()}
    return torch.cat([values] * copies) if isinstance(values, Tensor) else values * copies
