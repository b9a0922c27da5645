"""The OmniMoT network. Parameters are named as in diffusers' Cosmos3OmniTransformer, but `blocks` for `layers`."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halation.models.linear import route_linears
from halation.models.mot.architecture import Architecture
from halation.models.mot.attention import TextKeys
from halation.models.mot.block import MoTBlock, Stream
from halation.models.mot.mlp import balance_loss
from halation.models.mot.pack import NO_TARGET, Pack, Run
from halation.models.tokens import sum_by_sample
from halation.transfers import to_device

HEAD_PREFIXES = {"vision": "proj_", "time": "time_embedder.", "sound": "audio_", "action": "action_"}
_OUT = {"vision": "proj_out", "sound": "audio_proj_out", "action": "action_proj_out"}
_SLOWEST_WAVE = 1 / 32  # of the fastest, whose period is four places


class MoTOutput(NamedTuple):
    """It covers this rank's tokens alone."""

    velocities: dict[str, Tensor]  # by modality, float32 [N, features]
    logits: Tensor | None  # [text tokens, vocabulary], if text is predicted
    und_usage: list[Tensor]  # of each layer with experts
    gen_usage: list[Tensor]
    text_keys: list[TextKeys]  # of each layer, if there are no gradients


class TimeEmbedder(nn.Module):
    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.features = features
        self.linear_1, self.linear_2 = nn.Linear(features, width), nn.Linear(width, width)

    def forward(self, sigma: Tensor) -> Tensor:
        """Cosmos3 embeds sigma itself, and not 1000 times it. That leaves too little for bfloat16 to resolve."""
        half = self.features // 2
        angles = sigma[:, None] * (-math.log(10_000) / half * torch.arange(half, device=sigma.device)).exp()
        with torch.autocast(sigma.device.type, enabled=False):
            waves = torch.cat([angles.cos(), angles.sin()], dim=1).to(self.linear_1.weight.dtype)
            return self.linear_2(F.silu(self.linear_1(waves)))


class EmbodimentLinear(nn.Module):
    """A linear layer for each embodiment, of which a run uses one."""

    def __init__(self, inputs: int, outputs: int, count: int, embodiment: int) -> None:
        super().__init__()
        self.embodiment = embodiment
        self.fc, self.bias = nn.Embedding(count, inputs * outputs), nn.Embedding(count, outputs)

    def forward(self, x: Tensor) -> Tensor:
        bias = self.bias.weight[self.embodiment]
        return torch.addmm(bias, x, self.fc.weight[self.embodiment].view(-1, len(bias)))


class OmniMoT(nn.Module):
    def __init__(self, shape: Architecture, embodiment: int = 0, freeze_und: bool = False) -> None:
        super().__init__()
        self.shape, width = shape, shape.hidden_size
        self.embed_tokens = nn.Embedding(shape.vocab_size, width)
        self.time_embedder = TimeEmbedder(shape.frequency_embedding_size, width)
        self.blocks = nn.ModuleList(MoTBlock(shape, layer) for layer in range(shape.num_hidden_layers))
        self.norm, self.norm_moe_gen = (nn.RMSNorm(width, shape.rms_norm_eps) for _ in range(2))
        self.lm_head = nn.Linear(width, shape.vocab_size, bias=False)
        self.proj_in, self.proj_out = nn.Linear(shape.patch_features, width), nn.Linear(width, shape.patch_features)
        if shape.sound_gen:
            self.audio_proj_in = nn.Linear(shape.sound_dim, width)
            self.audio_proj_out = nn.Linear(width, shape.sound_dim)
            self.audio_modality_embed = nn.Parameter(torch.empty(width))
        if shape.action_gen:
            self.action_proj_in = EmbodimentLinear(shape.action_dim, width, shape.num_embodiment_domains, embodiment)
            self.action_proj_out = EmbodimentLinear(width, shape.action_dim, shape.num_embodiment_domains, embodiment)
            self.action_modality_embed = nn.Parameter(torch.empty(width))
        for module in filter(None, self._untrained(freeze_und)):
            module.requires_grad_(False)
        self.train_heads(shape.idle, False)
        route_linears(self)

    def train_heads(self, heads: Iterable[str], trained: bool) -> None:
        prefixes = tuple(HEAD_PREFIXES[head] for head in heads)
        for name, value in self.named_parameters():
            if name.startswith(prefixes):
                value.requires_grad_(trained)

    def forward(
        self, pack: Pack, values: Mapping[str, Tensor], sigma: Tensor, text_keys: Sequence[TextKeys] = ()
    ) -> MoTOutput:
        """`values` are the pack's tokens at the noise levels `sigma`, [B]. With `text_keys`, the text is not run."""
        und = None if text_keys else self._stream(self.embed_tokens(pack.text_ids), pack.und)
        gen = self._stream(self._embed(pack, values, sigma), pack.gen)
        outputs = []
        for layer, block in enumerate(self.blocks):
            output = block(und, gen, pack.layout, text_keys[layer] if text_keys else None)
            und = None if und is None or output.und is None else und._replace(x=output.und)
            gen = gen._replace(x=output.gen)
            outputs.append(output._replace(und=None, gen=None))
        x = self.norm_moe_gen(gen.x)
        return MoTOutput(
            {name: getattr(self, _OUT[name])(x.index_select(0, rows)).float() for name, rows in pack.rows.items()},
            None if und is None else self.lm_head(self.norm(und.x)),
            [output.und_usage for output in outputs if output.und_usage is not None],
            [output.gen_usage for output in outputs if output.gen_usage is not None],
            [output.text_keys for output in outputs if output.text_keys is not None],
        )

    def _embed(self, pack: Pack, values: Mapping[str, Tensor], sigma: Tensor) -> Tensor:
        rows = torch.cat(list(pack.rows.values()))
        is_noisy = torch.cat([pack.loss_mask[name][own].any(1, keepdim=True) for name, own in pack.own.items()])
        time = self.time_embedder(1000 * self.shape.timestep_scale * sigma).index_select(0, pack.gen.samples[rows])
        x = torch.cat([self._project(name, values[name][own]).float() for name, own in pack.own.items()])
        x = (x + is_noisy * time).index_select(0, rows.argsort())
        return x if pack.places is None else x + _place_waves(pack.places, x.shape[1])

    def _project(self, modality: str, values: Tensor) -> Tensor:
        if modality == "sound":
            return self.audio_proj_in(values) + self.audio_modality_embed
        if modality == "action":
            return self.action_proj_in(values) + self.action_modality_embed
        return self.proj_in(values)

    def _stream(self, x: Tensor, run: Run) -> Stream:
        """Frequencies take turns among time, height and width, and those left over go to time."""
        shape = self.shape
        if shape.rope_frequencies:
            frequencies = torch.tensor(shape.rope_frequencies)
        else:
            frequencies = 1 / shape.rope_theta ** (torch.arange(0, shape.head_dim, 2) / shape.head_dim)
        index = torch.arange(len(frequencies))
        axes = torch.where(index // 3 < torch.tensor(shape.rope_axes_dim)[index % 3], index % 3, 0)
        angles = (run.positions.index_select(1, to_device(axes, x.device)) * to_device(frequencies, x.device))[:, None]
        cos, sin = angles.cos(), angles.sin()
        return Stream(x.float(), torch.cat([cos, cos], dim=2), torch.cat([-sin, sin], dim=2), run.samples)

    def _untrained(self, freeze_und: bool) -> Iterator[nn.Module | None]:
        """Yield what is frozen, and what no loss reaches."""
        towers = [block.und for block in self.blocks if isinstance(block, MoTBlock)]
        if freeze_und:
            yield from (self.embed_tokens, *(module for tower in towers for module in tower))
        if freeze_und or not self.shape.predict_text_tokens:
            last = towers[-1]
            yield from (last.query, last.query_norm, last.out, last.mlp_norm, last.mlp, self.norm, self.lm_head)


def _place_waves(places: Tensor, width: int) -> Tensor:
    """Return [N, width] sinusoids of each token's place. RoPE only steers attention, but a policy must read off where
    in a picture a thing lies."""
    count = width // 6
    frequencies = math.pi / 2 * _SLOWEST_WAVE ** torch.linspace(0, 1, count, device=places.device)
    angles = (places[:, :3, None] * frequencies).flatten(1)
    return F.pad(torch.cat([angles.sin(), angles.cos()], dim=1) * places[:, 3:], (0, width - 6 * count))


def auxiliary_losses(output: MoTOutput, pack: Pack, freeze_und: bool) -> dict[str, tuple[Tensor, Tensor]]:
    """Return each sample's sum and count for the next-token loss, and for the experts' balance loss."""
    layout, losses = pack.layout, {}
    if output.logits is not None:
        errors = F.cross_entropy(output.logits.float(), pack.next_ids, ignore_index=NO_TARGET, reduction="none")
        own = sum_by_sample(errors, pack.next_ids != NO_TARGET, pack.und.samples, len(layout.und_lengths))
        sums, counts = layout.sequence.sum(own.contiguous())
        losses["text"] = (sums, counts)
    und_usage, gen_usage = [] if freeze_und else output.und_usage, output.gen_usage
    if gen_usage:
        lengths = [layout.und_lengths] * len(und_usage) + [layout.gen_lengths] * len(gen_usage)
        usage = layout.sequence.sum(torch.stack(und_usage + gen_usage))
        balance = balance_loss(usage, to_device(lengths, usage.device, torch.float32)).mean(0)
        losses["balance"] = (balance, torch.ones_like(balance))
    return losses
