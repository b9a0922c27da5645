"""Training and sampling Wan's transformer by rectified flow."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from halation.data.batch import Batch, Clips, Cost, DataFacts, SampleShape
from halation.data.draws import Draws
from halation.data.pixels import by_shape
from halation.errors import HalationError
from halation.flops import Work
from halation.flops.wan import compute_wan_work
from halation.geometry import Size, check_size
from halation.models import flow
from halation.models.base import StepOutput
from halation.models.lora import is_adapter, plain_name, with_adapters
from halation.models.pipeline import Pipeline
from halation.models.text_model import Generated, Generation, MakeRoom, TextModel
from halation.models.wan.config import DEFAULT_IMAGE_TO_VIDEO, WanConfig
from halation.models.wan.embeddings import TextEmbeddings
from halation.models.wan.network import TIMESTEPS, build_network, scheduler_shift, shape_of
from halation.models.wan.sequence import TokenSplitter
from halation.models.wan.text_encoder import TextEncoder
from halation.parallel.sequence import SequenceGroup
from halation.parallel.world import World
from halation.tokenizer import WanTokenizer
from halation.transfers import to_device

PATCH = 2  # latent pixels on a token's side
_TASKS = ("text_to_image", "text_to_video", "image_to_video")


class WanModel(TextModel):
    """Its network starts on the meta device."""

    chances = 2  # The second decides whether the first frame is given.
    needs_captions = True
    packs_one_shape = True  # A call of the network takes one shape, and sharded ranks must call it equally often.
    wide_weights = ("scale_shift_table",)
    network: Any
    pipeline: Pipeline

    def __init__(self, config: WanConfig, facts: DataFacts, tokenizer: WanTokenizer, precision: torch.dtype) -> None:
        pipeline = Pipeline(config.pretrained)
        network = build_network(pipeline, config.lora, precision, tokenizer.device)
        super().__init__(network, tokenizer, precision)
        self.config, self.facts, self.pipeline, self.token_budget = config, facts, pipeline, config.token_budget
        self.shape, self.shift = shape_of(network, config.lora), config.shift or scheduler_shift(pipeline)
        self.text = TextEmbeddings(TextEncoder(pipeline, precision, self.device))
        self._splitter = TokenSplitter(network)
        self._takes_first_frame = bool(pipeline.index.get("expand_timesteps"))
        default = DEFAULT_IMAGE_TO_VIDEO if self._takes_first_frame else 0
        self._image_to_video = default if config.image_to_video is None else config.image_to_video
        if self._image_to_video:
            self._require_first_frames(f"model.image_to_video={self._image_to_video}")

    def initial_weights(self, seed: int) -> Iterator[tuple[str, Tensor]]:
        stored, state = self.pipeline.weights, self.network.state_dict()
        stored.check_fit({plain_name(name): value.shape for name, value in state.items() if not is_adapter(name)})
        return with_adapters(self.network, stored.items(), seed)

    @property
    def attention_heads(self) -> int:
        return self.network.config.num_attention_heads

    @property
    def vocabulary(self) -> dict[str, int]:
        return self.text.encoder.vocabulary

    def expect_prompt(self, name: str, prompt: str) -> None:
        self.text.expect(name, prompt)

    def prepare_text(self, captions: Iterable[str], folder: Path, world: World, make_room: MakeRoom) -> None:
        self.text.prepare(captions, folder, world, make_room)

    def embed_expected(self) -> None:
        self.text.hold_expected()

    def cost(self, sample: SampleShape) -> Cost:
        self.text.encoder.token_ids(sample.name, sample.caption)
        grid = self._latent_grid(sample.name, sample.size, sample.frames)
        work = self._work(1, *grid)
        if self.token_budget and work.tokens > self.token_budget:
            raise HalationError(
                f"{sample.name} has {work.tokens} tokens at {sample.size} and {sample.frames} frames, and "
                f"model.token_budget is {self.token_budget}; raise the budget, or lower data.size or data.frames"
            )
        return Cost(work.tokens, work.forward_flops + work.backward_flops, self.tokenizer.latent_ch * math.prod(grid))

    def training_step(self, batch: Batch, latents: Clips) -> StepOutput:
        order, shares, work = [], [], Work()
        draws = self.draws(batch, [clip.numel() for clip in latents])
        sigma = flow.logit_normal_sigma(draws.levels, self.shift)
        for places, clean in by_shape(latents):
            order.append(rows := to_device(places, self.device))
            shares.append(self._loss_share(batch, draws, places, clean.float(), sigma[rows]))
            work += self._work(len(places), *clean.shape[2:])
        losses = self.sequence.sum(torch.cat(shares)).index_select(0, torch.cat(order).argsort())
        return StepOutput(sample_losses=losses, sigma=sigma, work=work)

    def sample_latents(
        self, prompt: str, noise: Tensor, num_steps: int, cfg_scale: float, first_frame: Tensor | None = None
    ) -> Tensor:
        """`noise` and the result are [C,T,h,w]. `first_frame` is the latents of a picture, [C,1,h,w]."""
        start, prompts = noise[None].to(self.device, torch.float32), [prompt] if cfg_scale == 1 else [prompt, ""]
        unknown = torch.ones(1, noise.shape[1], dtype=torch.bool, device=self.device)
        if first_frame is not None:
            self._require_first_frames("image_to_video")
            start, unknown[:, 0] = torch.cat([first_frame[None].to(start), start[:, :, 1:]], dim=2), False

        def guided(x: Tensor, sigma: Tensor) -> Tensor:
            levels = sigma if first_frame is None else sigma[:, None] * unknown
            velocity, *empty = (self._velocity(x, levels, text[None], SequenceGroup()) for text in texts)
            return (torch.lerp(empty[0], velocity, cfg_scale) if empty else velocity) * unknown[:, None, :, None, None]

        with self.evaluating():
            texts = self.text.of_prompts(["the prompt"] * len(prompts), prompts)
            return flow.integrate(guided, start, num_steps, self.shift)[0]

    def check_task(self, task: str) -> None:
        if task not in _TASKS:
            raise HalationError(f"{task} is not a task of Wan's; use one of {', '.join(_TASKS)}")

    def _generate(self, asked: Generation) -> Generated:
        """The frame rate labels the result, and does not change it."""
        grid = self._latent_grid("the clip", asked.size, asked.frames)
        noise = flow.starting_noise([asked.seed], (self.tokenizer.latent_ch, *grid), self.device)[0]
        first_frame = None if asked.pixels is None else self.tokenizer.encode(asked.pixels[None])[0]
        latents = self.sample_latents(asked.prompt, noise, asked.num_steps, asked.cfg_scale, first_frame)
        return Generated(self.decode(latents[None])[0], None, None, asked.fps)

    def _loss_share(self, batch: Batch, draws: Draws, places: list[int], clean: Tensor, sigma: Tensor) -> Tensor:
        """What this rank's tokens add to the losses of clips of one shape."""
        frames, dropout = clean.shape[2], self.config.caption_dropout if self.training else 0
        captions = ["" if draws.chances[place][0] < dropout else batch["captions"][place] for place in places]
        text = self.text.of_captions([batch["names"][place] for place in places], captions)

        may_be_given = self._mixes_tasks(frames)
        given = [may_be_given and draws.chances[place][1] < self._image_to_video for place in places]
        unknown = to_device([[not is_given] + [True] * (frames - 1) for is_given in given], self.device)  # [B,T]
        noise = torch.stack([draws.noise_of(place, clean.shape[1:]) for place in places])
        noisy, target = flow.add_noise(clean, noise, sigma)
        noisy = noisy.where(unknown[:, None, :, None, None], clean)

        velocity = self._velocity(noisy, sigma[:, None] * unknown if may_be_given else sigma, text, self.sequence)
        squares = (velocity - target).square().unflatten(4, (-1, PATCH)).unflatten(3, (-1, PATCH))
        errors = (squares.mean((1, 4, 6)) * unknown[:, :, None, None]).flatten(1)  # [B, tokens]
        total = errors.shape[1]
        return errors[:, self.sequence.own(total)].sum(1) / (total * unknown.float().mean(1))

    def _velocity(self, latents: Tensor, sigma: Tensor, text: Tensor, sequence: SequenceGroup) -> Tensor:
        """At latents [B,C,T,h,w], with a noise level for each clip, [B], or for each of its frames, [B,T]."""
        total = math.prod(latents.shape[2:]) // PATCH**2
        if sigma.ndim == 2:
            own = sigma.repeat_interleave(total // sigma.shape[1], dim=1)[:, sequence.own(total)]
            sigma = own if own.numel() else sigma[:, :1]  # The network cannot take an empty run of timesteps.
        with self._splitter.across(sequence, total):
            return self.run_network(latents, sigma * TIMESTEPS, text).sample.float()

    def _mixes_tasks(self, latent_frames: int) -> bool:
        """Whether a clip may be given its first frame. Then it has a timestep for each token, given it or not."""
        return self._image_to_video > 0 and latent_frames > 1

    def _require_first_frames(self, asker: str) -> None:
        if not self._takes_first_frame:
            raise HalationError(
                f"{asker} needs a model that takes a first frame, and {self.config.pretrained} takes text alone; "
                "use Wan 2.2 TI2V-5B"
            )

    def _latent_grid(self, name: str, size: Size, frames: int) -> tuple[int, int, int]:
        factor, positions = self.tokenizer.spatial_compression_factor, self.network.config.rope_max_seq_len
        check_size(size, factor * PATCH, f"the size of {name}", f"the tokenizer's {factor} times Wan's patch, {PATCH}")
        longest, widest = self.tokenizer.get_pixel_num_frames(positions), positions * factor * PATCH
        if frames > longest or max(size) > widest:
            raise HalationError(
                f"{name} has {frames} frames of {size}, and the model has positions for {longest} frames and "
                f"{widest} pixels a side; use fewer frames or a smaller size"
            )
        return self.tokenizer.latent_grid(size, frames)

    def _work(self, samples: int, frames: int, height: int, width: int) -> Work:
        tokens, recompute = frames * height * width // PATCH**2, self.config.activation_checkpointing.mode == "full"
        return compute_wan_work(self.shape, samples, tokens, self._mixes_tasks(frames), recompute)
