"""Samples laid end to end, as one sequence for each tower, and this rank's runs of the two."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from halation.models.mot.architecture import Architecture
from halation.models.mot.attention import PackLayout, TextKeys
from halation.models.mot.tokens import Part
from halation.parallel.sequence import SequenceGroup
from halation.transfers import to_device

NO_TARGET = -100


class PackedSample(NamedTuple):
    text: tuple[int, ...]
    parts: dict[str, Part]  # by modality, in the order of their tokens
    observed: int = 0  # For actions alone: so many first gen tokens are clean, and do not see the rest.

    def divided(self) -> tuple["PackedSample", "PackedSample"]:
        """Return the observation, and the actions."""
        rows, action = self.observed - len(self.parts["vision"].values), self.parts["action"]
        state, chunk = (Part(*(x[cut] for x in action[:3])) for cut in (slice(rows), slice(rows, None)))
        return self._replace(parts=self.parts | {"action": state}), self._replace(parts={"action": chunk})


class Run(NamedTuple):
    """This rank's tokens in one tower."""

    samples: Tensor  # [N]: the index of each token's sample
    positions: Tensor  # [N, 3]


class Pack:
    """A modality that no sample has, or that falls to other ranks, is still there, with no rows.

    With `shares_text`, a text that several samples have is computed once. In sampling, an observation and its actions
    are a pack each, and `stage` says which this is.
    """

    def __init__(
        self,
        samples: Sequence[PackedSample],
        shape: Architecture,
        sequence: SequenceGroup,
        device: torch.device,
        shares_text: bool = False,
        stage: Literal["observation", "actions"] | None = None,
    ) -> None:
        self._features, self._margin, self._device = shape.features, shape.time_margin, device
        firsts: dict[object, int] = {}
        owners = [firsts.setdefault(x.text if shares_text else place, place) for place, x in enumerate(samples)]
        texts = [sample.text if owners[place] == place else () for place, sample in enumerate(samples)]
        und_lengths = [len(text) + x.observed * (stage == "actions") for text, x in zip(texts, samples, strict=True)]
        gen_lengths = [sum(len(part.values) for part in sample.parts.values()) for sample in samples]
        observed = [0 if stage else sample.observed for sample in samples]
        self.layout = PackLayout(und_lengths, gen_lengths, sequence, device, owners, observed)
        self.layout.keeps_gen = stage == "observation"
        self.text_keys: Sequence[TextKeys] = ()  # of each layer, kept from one step of sampling to the next
        self._lay_out_text(texts, sequence.own(sum(und_lengths)))
        self._lay_out_parts(samples, sequence.own(sum(gen_lengths)))

    def _lay_out_text(self, texts: Sequence[tuple[int, ...]], own: slice) -> None:
        def mine(rows: Iterable[Iterable[int]]) -> Tensor:
            return to_device(list(chain.from_iterable(rows))[own], self._device, torch.long)

        self.text_ids = mine(texts)
        self.next_ids = mine((*text[1:], NO_TARGET) for text in texts if text)
        places = mine(range(len(text)) for text in texts).float()
        self.und = Run(mine([index] * len(text) for index, text in enumerate(texts)), places[:, None].expand(-1, 3))

    def _lay_out_parts(self, samples: Sequence[PackedSample], own: slice) -> None:
        parts = [(name, part) for sample in samples for name, part in sample.parts.items()]
        owners = torch.repeat_interleave(torch.tensor(self.layout.gen_lengths))[own]
        positions = torch.cat([part.positions for _, part in parts])[own]
        self.places: Tensor | None = None  # [N, 4]: the position within its sample, and 1 for a token of actions alone
        if any(sample.observed for sample in samples):
            is_placed = torch.tensor([sample.observed > 0 for sample in samples])[owners, None]
            self.places = to_device(torch.cat([positions, is_placed], dim=1), self._device)
        positions[:, 0] += torch.tensor([len(sample.text) for sample in samples])[owners] + self._margin
        self.gen = Run(to_device(owners, self._device), to_device(positions, self._device))

        kinds = torch.tensor([list(self._features).index(name) for name, _ in parts])
        kinds = kinds.repeat_interleave(torch.tensor([len(part.values) for _, part in parts]))
        self.own: dict[str, slice] = {}  # this rank's share of each modality's tokens
        self.rows: dict[str, Tensor] = {}  # where that share lies in `gen`
        self.values: dict[str, Tensor] = {}  # of all ranks, as is the mask
        self.loss_mask: dict[str, Tensor] = {}
        self.counted: dict[str, Tensor] = {}
        for kind, (modality, features) in enumerate(self._features.items()):
            before, rows = int((kinds[: own.start] == kind).sum()), (kinds[own] == kind).nonzero()[:, 0]
            self.own[modality], self.rows[modality] = slice(before, before + len(rows)), to_device(rows, self._device)
            present, nothing = [part for name, part in parts if name == modality], torch.zeros(0, features)
            values, masks = [part.values for part in present], [part.loss_mask for part in present]
            self.values[modality] = to_device(torch.cat(values or [nothing]), self._device)
            self.loss_mask[modality] = to_device(torch.cat(masks or [nothing.bool()]), self._device)
            if any(part.counted is not None for part in present):
                self.counted[modality] = torch.cat([x.loss_mask if x.counted is None else x.counted for x in present])
