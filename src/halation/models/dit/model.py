"""Training and sampling a DiT by rectified flow."""

import logging
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from halation.data.batch import Batch, Cost, SampleShape
from halation.errors import HalationError
from halation.flops import DiTShape, compute_dit_work
from halation.geometry import Size, check_size
from halation.models import flow
from halation.models.base import DiffusionModel, StepOutput
from halation.models.dit.config import DiTConfig
from halation.models.dit.network import DiT
from halation.tokenizer import WanTokenizer

log = logging.getLogger(__name__)


class DiTModel(DiffusionModel):
    def __init__(
        self, config: DiTConfig, size: Size, num_classes: int, tokenizer: WanTokenizer, precision: torch.dtype
    ) -> None:
        factor = tokenizer.spatial_compression_factor
        reason = f"the tokenizer's {factor} times model.patch_size {config.patch_size}"
        check_size(size, factor * config.patch_size, "data.size", reason)
        shape = DiTShape(
            **config.sizes,
            latent_channels=tokenizer.latent_ch,
            latent_height=size.height // factor,
            latent_width=size.width // factor,
            num_classes=num_classes,
        )
        super().__init__(DiT(shape).to(tokenizer.device), tokenizer, precision)
        self.config, self.shape, self.num_classes = config, shape, num_classes
        self._warned_of_guidance = False

    def training_step(self, batch: Batch, latents: Tensor) -> StepOutput:
        clean = latents[:, :, 0].float()
        randomness = flow.SampleRandomness(batch["seeds"], self.device)
        sigma = flow.draw_sigma(randomness, self.config.shift)
        dropped = randomness.chance(self.config.class_dropout if self.training else 0)
        noisy, target = flow.add_noise(clean, randomness.normal(*clean.shape[1:]), sigma)
        velocity = self.run_network(noisy, sigma, batch["labels"].masked_fill(dropped, self.num_classes))
        return StepOutput(
            sample_losses=(velocity - target).square().flatten(1).mean(1),
            sigma=sigma,
            work=compute_dit_work(self.shape, len(clean), self.config.activation_checkpointing.mode == "full"),
        )

    def cost(self, sample: SampleShape) -> Cost:
        return Cost(self.shape.tokens, compute_dit_work(self.shape, 1).forward_flops)

    def check_class_ids(self, class_ids: Sequence[int]) -> None:
        for class_id in class_ids:
            if not 0 <= class_id < self.num_classes:
                raise HalationError(
                    f"class id {class_id} is out of range; the data has ids 0 to {self.num_classes - 1}"
                )

    @torch.no_grad()
    def generate_image(
        self, class_ids: Sequence[int], num_steps: int = 50, cfg_scale: float = 1.5, seed: int | Sequence[int] = 0
    ) -> Tensor:
        """An image for each class id, [B,3,H,W] in [0, 1]. `seed` is one for each image, or the first of a run."""
        self.check_class_ids(class_ids)
        seeds = range(seed, seed + len(class_ids)) if isinstance(seed, int) else seed
        if not len(class_ids) or len(seeds) != len(class_ids) or min(seeds) < 0:
            raise HalationError(
                f"sampling needs class ids, and a seed of 0 or more for each; got {class_ids} and {seed}"
            )
        if num_steps < 1 or not math.isfinite(cfg_scale):
            raise HalationError(f"sampling needs a step or more and a finite scale; got {num_steps} and {cfg_scale}")
        if cfg_scale != 1 and not self.config.class_dropout and not self._warned_of_guidance:
            self._warned_of_guidance = True
            log.warning("model.class_dropout is 0, so the null class is untrained and only a scale of 1 is sound.")
        labels = torch.as_tensor(class_ids, device=self.device)
        with_null = torch.cat([labels, torch.full_like(labels, self.num_classes)])

        def guided(x: Tensor, sigma: Tensor) -> Tensor:
            if cfg_scale == 1:
                return self.run_network(x, sigma, labels).float()
            both = self.run_network(torch.cat([x, x]), sigma.repeat(2), with_null)
            conditional, unconditional = both.float().chunk(2)
            return unconditional + cfg_scale * (conditional - unconditional)

        shape = (self.shape.latent_channels, self.shape.latent_height, self.shape.latent_width)
        noise = flow.SampleRandomness(seeds, self.device).normal(*shape)
        latents = flow.integrate(guided, noise, num_steps, self.config.shift)
        return (self.tokenizer.decode(latents[:, :, None])[:, :, 0].float() + 1) / 2
