"""Training and sampling a DiT by rectified flow."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from halation.data.batch import Batch, Clips, Cost, DataFacts, SampleShape
from halation.data.pixels import by_shape
from halation.errors import HalationError
from halation.flops import DiTShape, Work, compute_dit_work
from halation.models import flow
from halation.models.base import DiffusionModel, StepOutput
from halation.models.dit.config import DiTConfig
from halation.models.dit.network import DiT, Group, from_patches, initial_value, to_patches
from halation.parallel.sequence import SequenceGroup
from halation.tokenizer import WanTokenizer
from halation.transfers import to_device

_PIXELS_PER_BATCH = 2**18

log = logging.getLogger(__name__)


class DiTModel(DiffusionModel):
    """Its network starts on the meta device. It trains on any buckets, and samples at the data's commonest size."""

    def __init__(self, config: DiTConfig, facts: DataFacts, tokenizer: WanTokenizer, precision: torch.dtype) -> None:
        factor = tokenizer.spatial_compression_factor
        shape = DiTShape(
            **config.sizes,
            latent_channels=tokenizer.latent_ch,
            latent_height=facts.size.height // factor,
            latent_width=facts.size.width // factor,
            num_classes=len(facts.class_names),
        )
        with torch.device("meta"):
            network = DiT(shape)
        super().__init__(network, tokenizer, precision)
        self.config, self.shape, self.num_classes = config, shape, shape.num_classes
        self._warned_of_guidance = False

    def initial_weights(self, seed: int) -> Iterator[tuple[str, Tensor]]:
        generator = torch.Generator().manual_seed(seed)
        for name, value in self.network.state_dict().items():
            yield name, initial_value(name, value.shape, generator)

    @property
    def attention_heads(self) -> int:
        return self.shape.num_heads

    def training_step(self, batch: Batch, latents: Clips) -> StepOutput:
        order, groups, targets, work = [], [], [], Work()
        draws = self.draws(batch, [clip.numel() for clip in latents])
        dropout = self.config.class_dropout if self.training else 0
        dropped = to_device([chance < dropout for (chance,) in draws.chances], self.device)
        labels = batch["labels"].masked_fill(dropped, self.num_classes)
        sigma = flow.logit_normal_sigma(draws.levels, self.config.shift)
        for places, stacked in by_shape(latents):
            clean, rows = stacked[:, :, 0].float(), to_device(places, self.device)
            noise = torch.stack([draws.noise_of(place, clean.shape[1:]) for place in places])
            noisy, target = flow.add_noise(clean, noise, sigma[rows])
            order.append(rows)
            groups.append(Group(noisy, sigma[rows], labels[rows]))
            targets.append(to_patches(target, self.shape.patch_size))
            work += self._work(clean.shape[2], clean.shape[3], len(places))
        shares = [
            (velocity - target[:, self.sequence.own(target.shape[1])]).square().sum((1, 2)) / target[0].numel()
            for velocity, target in zip(self.run_network(groups, self.sequence), targets, strict=True)
        ]
        losses = self.sequence.sum(torch.cat(shares)).index_select(0, torch.cat(order).argsort())
        return StepOutput(sample_losses=losses, sigma=sigma, work=work)

    def cost(self, sample: SampleShape) -> Cost:
        _, height, width = self.tokenizer.latent_grid(sample.size, 1)
        work = self._work(height, width, 1)
        return Cost(work.tokens, work.forward_flops, self.shape.latent_channels * height * width)

    def _work(self, height: int, width: int, samples: int) -> Work:
        shape = replace(self.shape, latent_height=height, latent_width=width)
        return compute_dit_work(shape, samples, self.config.activation_checkpointing.mode == "full")

    def velocity(self, latents: Tensor, sigma: Tensor, labels: Tensor) -> Tensor:
        """At latents [B,C,H,W], all on this rank."""
        (patches,) = self.run_network([Group(latents, sigma, labels)], SequenceGroup())
        return from_patches(patches.float(), latents.shape, self.shape.patch_size)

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
        if not len(class_ids) or len(seeds) != len(class_ids):
            raise HalationError(f"sampling needs class ids, and a seed for each; got {class_ids} and {seed}")
        flow.check_sampler(num_steps, cfg_scale, min(seeds))
        if cfg_scale != 1 and not self.config.class_dropout and not self._warned_of_guidance:
            self._warned_of_guidance = True
            log.warning("model.class_dropout is 0, so the null class is untrained and only a scale of 1 is sound.")
        labels = torch.as_tensor(class_ids, device=self.device)
        with_null = torch.cat([labels, torch.full_like(labels, self.num_classes)])

        def guided(x: Tensor, sigma: Tensor) -> Tensor:
            if cfg_scale == 1:
                return self.velocity(x, sigma, labels)
            conditional, unconditional = self.velocity(torch.cat([x, x]), sigma.repeat(2), with_null).chunk(2)
            return unconditional + cfg_scale * (conditional - unconditional)

        shape = (self.shape.latent_channels, self.shape.latent_height, self.shape.latent_width)
        latents = flow.integrate(guided, flow.starting_noise(seeds, shape, self.device), num_steps, self.config.shift)
        return (self.decode(latents[:, :, None])[:, :, 0] + 1) / 2

    def generate_each(
        self, class_ids: Sequence[int], num_steps: int, cfg_scale: float, seeds: Sequence[int]
    ) -> Iterator[Tensor]:
        """Any number of images, each [3,H,W], made a batch at a time."""
        pixels = self.shape.latent_height * self.shape.latent_width * self.tokenizer.spatial_compression_factor**2
        count = max(_PIXELS_PER_BATCH // pixels, 1)
        for batch in (slice(start, start + count) for start in range(0, len(class_ids), count)):
            yield from self.generate_image(class_ids[batch], num_steps, cfg_scale, seeds[batch])
