"""Each sample's losses, from the tokens that the ranks of a sequence group hold between them."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from halation.models.mot.config import MoTConfig
from halation.models.mot.mlp import balance_loss
from halation.models.mot.network import Prediction
from halation.models.mot.pack import NO_TARGET, Pack
from halation.transfers import to_device


def sample_losses(
    prediction: Prediction, targets: Mapping[str, Tensor], pack: Pack, config: MoTConfig
) -> tuple[Tensor, dict[str, Tensor]]:
    """The weighted loss, [B], and its unweighted terms by name, which are NaN for a sample without them."""
    layout, rows = pack.layout, {}
    for name, target in targets.items():
        errors = (prediction.velocities[name] - target).square() * pack.unknown[name]
        rows[name] = (errors.sum(1), pack.unknown[name].sum(1), pack.gen.samples[pack.rows[name]])
    if prediction.logits is not None:
        errors = F.cross_entropy(prediction.logits.float(), pack.next_ids, ignore_index=NO_TARGET, reduction="none")
        rows["text"] = (errors, pack.next_ids != NO_TARGET, pack.und.samples)
    own = torch.stack([_sum_by_sample(*row, len(layout.und_lengths)) for row in rows.values()])
    sums, counts = layout.sequence.sum(own).unbind(-1)
    means = (sums / counts.clamp(min=1)).float()
    total = sum(
        mean * (config.action_weight if name == "action" else 1) for name, mean in zip(rows, means, strict=True)
    )
    assert isinstance(total, Tensor)
    terms = dict(zip(rows, means.detach().masked_fill(counts == 0, math.nan), strict=True))

    und_usage, gen_usage = [] if config.freeze_und else prediction.und_usage, prediction.gen_usage
    if gen_usage:
        lengths = [layout.und_lengths] * len(und_usage) + [layout.gen_lengths] * len(gen_usage)
        usage = layout.sequence.sum(torch.stack(und_usage + gen_usage))
        balance = balance_loss(usage, to_device(lengths, total.device, total.dtype)).mean(0)
        total, terms["balance"] = total + config.balance_weight * balance, balance.detach()
    return total, terms


def _sum_by_sample(errors: Tensor, counts: Tensor, samples: Tensor, batch_size: int) -> Tensor:
    """[B, 2], in float64: a long clip has more values than float32 can count."""
    rows = torch.stack([errors.double(), counts.double()], dim=1)
    return rows.new_zeros(batch_size, 2).index_add(0, samples, rows)
