"""Samples laid end to end, as one sequence for each tower, and this rank's runs of the two."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from halation.models.mot.architecture import Architecture
from halation.models.mot.attention import Layout
from halation.models.mot.tokens import Tokens
from halation.parallel.sequence import SequenceGroup
from halation.transfers import to_device

NO_TARGET = -100


class Sample(NamedTuple):
    text: tuple[int, ...]
    parts: dict[str, Tokens]  # by modality, in the order of their tokens


class Run(NamedTuple):
    """This rank's tokens in one tower."""

    samples: Tensor  # [N]: the index of each token's sample
    positions: Tensor  # [N, 3]


class Pack:
    """A modality that no sample has, or that falls to other ranks, is still there, with no rows."""

    def __init__(
        self, samples: Sequence[Sample], shape: Architecture, sequence: SequenceGroup, device: torch.device
    ) -> None:
        self._features, self._margin, self._device = shape.features, shape.time_margin, device
        und_lengths = [len(sample.text) for sample in samples]
        gen_lengths = [sum(len(part.values) for part in sample.parts.values()) for sample in samples]
        self.layout = Layout(und_lengths, gen_lengths, sequence, device)
        self._lay_out_text(samples, sequence.own(sum(und_lengths)))
        self._lay_out_parts(samples, sequence.own(sum(gen_lengths)))

    def gather(self, modality: str, parts: Iterable[Tensor], dtype: torch.dtype = torch.float32) -> Tensor:
        """This rank's rows, from the [N, features] of each sample that has the modality."""
        rows = list(parts) or [torch.zeros(0, self._features[modality], dtype=dtype)]
        return to_device(torch.cat(rows)[self._own[modality]], self._device)

    def _lay_out_text(self, samples: Sequence[Sample], own: slice) -> None:
        def mine(rows: Iterable[Iterable[int]]) -> Tensor:
            return to_device(list(chain.from_iterable(rows))[own], self._device, torch.long)

        texts = [sample.text for sample in samples]
        self.text_ids = mine(texts)
        self.next_ids = mine((*text[1:], NO_TARGET) for text in texts)
        places = mine(range(len(text)) for text in texts).float()
        self.und = Run(mine([index] * len(text) for index, text in enumerate(texts)), places[:, None].expand(-1, 3))

    def _lay_out_parts(self, samples: Sequence[Sample], own: slice) -> None:
        parts = [(name, part) for sample in samples for name, part in sample.parts.items()]
        owners = torch.repeat_interleave(torch.tensor(self.layout.gen_lengths))[own]
        positions = torch.cat([part.positions for _, part in parts])[own]
        positions[:, 0] += torch.tensor(self.layout.und_lengths)[owners] + self._margin
        self.gen = Run(to_device(owners, self._device), to_device(positions, self._device))

        kinds = torch.tensor([list(self._features).index(name) for name, _ in parts])
        kinds = kinds.repeat_interleave(torch.tensor([len(part.values) for _, part in parts]))
        self._own: dict[str, slice] = {}
        self.rows: dict[str, Tensor] = {}  # where each modality's tokens lie in `gen`
        self.values: dict[str, Tensor] = {}
        self.unknown: dict[str, Tensor] = {}
        for kind, modality in enumerate(self._features):
            before, rows = int((kinds[: own.start] == kind).sum()), (kinds[own] == kind).nonzero()[:, 0]
            self._own[modality], self.rows[modality] = slice(before, before + len(rows)), to_device(rows, self._device)
            present = [part for name, part in parts if name == modality]
            self.values[modality] = self.gather(modality, (part.values for part in present))
            self.unknown[modality] = self.gather(modality, (part.unknown for part in present), torch.bool)
