"""How much of a batch goes through the VAE at once: as much as helps its speed, within a memory budget."""

from typing import NamedTuple

import torch

from halation.geometry import TEMPORAL_FACTOR, Size, VAEShape

GIB = 2**30
DEFAULT_BUDGET = 16 * GIB  # for a caller who may yet allocate anything
_SHARE_OF_FREE = 0.8  # The rest is for the input, the output and the allocator's gaps.
# The tuned path's transformed weights, as a multiple of the plain ones, by the bytes of a float. A layer keeps one set
# for first frames and one or two for chunks.
_KEPT_WEIGHTS = {2: 3, 4: 5, 8: 5}

# Four latent frames fill a Winograd tile in the deepest stage; a longer chunk gains nothing.
_CHUNK_FRAMES = 4 * TEMPORAL_FACTOR
# On a CPU, larger tensors leave the cache, and malloc maps fresh pages for each one. A GPU wants large ones, but
# Triton's indices end at 2^31 elements.
_CPU_PIECE_BYTES, _GPU_PIECE_BYTES = 12 * 2**20, 256 * 2**20
# The ring's chunks cannot be cut up, and outgrow a piece by up to this factor to give the deep stages more frames.
_RING_PIECES = 8


class _Needs(NamedTuple):
    """Peak memory in frames of the outermost stage's activation, as profiled with uncompiled passes."""

    still: float  # for a single picture
    state: float
    piece: float  # for each frame of a piece
    chunk: float  # for each frame of a chunk


_ENCODER = _Needs(still=11, state=22, piece=9, chunk=1.1)
_RING = _ENCODER._replace(state=_ENCODER.state + 4)  # with frames on their way to the next rank
_DECODER = _Needs(still=15, state=48, piece=16, chunk=5)
# PyTorch's plain CPU conv unfolds its input 27-fold in float64, and for a lone clip whose channels x frames x
# height is at most this.
_UNFOLDED_UP_TO = 20480


class Sizes(NamedTuple):
    clips: int
    chunk_frames: int
    shortest_piece: int
    piece_bytes: int
    peak_bytes: int  # beyond input, output and weights


class _Costs:
    """Of running the encoder or the decoder at one frame size. `like` gives the dtype and the device."""

    def __init__(self, shape: VAEShape, size: Size, like: torch.Tensor, needs: _Needs) -> None:
        self._needs, self._like = needs, like
        self._decoding = needs is _DECODER
        self._column = (shape.decoder_width if self._decoding else shape.width) * size.height // shape.patch
        self.frame = self._column * size.width // shape.patch * like.itemsize  # bytes
        self.ideal = _CPU_PIECE_BYTES if like.is_cpu else _GPU_PIECE_BYTES
        self.fitting = self.ideal // self.frame  # frames in an ideal piece

    def sizes(self, clips: int, chunk: int, piece: int) -> Sizes:
        needs, like = self._needs, self._like
        is_small = clips == 1 and self._column * piece <= _UNFOLDED_UP_TO
        unfolded = 27 * (1 + self._decoding) if like.is_cpu and (is_small or like.dtype == torch.float64) else 0
        peak = clips * self.frame * (needs.state + piece * (needs.piece + unfolded) + chunk * needs.chunk)
        return Sizes(clips, chunk, min(piece, 4), clips * self.frame * piece, int(peak))

    def batched(self) -> list[Sizes]:
        """Whole chunks of as many clips as fit in a piece, and then of fewer."""
        most = self.fitting // _CHUNK_FRAMES
        return [self.sizes(clips, _CHUNK_FRAMES, _CHUNK_FRAMES) for clips in range(most, 0, -1)]


def budget_within(free: int) -> int:
    """Rounded down to whole GiB where there are any, so that equal runs on equal devices get equal budgets."""
    budget = max(int(_SHARE_OF_FREE * free), 1)
    return budget // GIB * GIB or budget


def kept_bytes(layers: torch.nn.Module) -> int:
    """What the tuned path is allowed for its own copies of these layers' weights."""
    return sum(weight.nbytes * _KEPT_WEIGHTS[weight.itemsize] for weight in layers.parameters())


def choose_sizes(shape: VAEShape, size: Size, frames: int, like: torch.Tensor, budget: int, *, decoding: bool) -> Sizes:
    """The fastest sizes that fit the budget, or else the smallest. `like` gives the dtype and the device."""
    needs = _DECODER if decoding else _ENCODER
    costs = _Costs(shape, size, like, needs)
    if frames == 1:
        clips = max(min(costs.fitting, int(budget / (needs.still * costs.frame))), 1)
        return Sizes(clips, _CHUNK_FRAMES, 4, costs.ideal, int(clips * needs.still * costs.frame))
    lengths = [(_CHUNK_FRAMES, piece) for piece in (8, 4) if piece <= max(costs.fitting, 4)]
    lengths += [(8, 4), (4, 4), (_CHUNK_FRAMES, 2), (8, 2), (4, 2)]
    return _first_within(budget, costs.batched() + [costs.sizes(1, chunk, piece) for chunk, piece in lengths])


def choose_ring_sizes(shape: VAEShape, size: Size, like: torch.Tensor, budget: int) -> Sizes:
    """The same for the ring, whose chunks go through every stage whole: the next rank waits for their last frames."""
    costs = _Costs(shape, size, like, _RING)
    longest = max(_RING_PIECES * costs.ideal // costs.frame, 4)
    single = [costs.sizes(1, chunk, chunk) for chunk in (_CHUNK_FRAMES, 8, 4) if chunk <= longest]
    sizes = _first_within(budget, costs.batched() + single)
    return sizes._replace(shortest_piece=sizes.chunk_frames)


def _first_within(budget: int, options: list[Sizes]) -> Sizes:
    return next((option for option in options if option.peak_bytes <= budget), options[-1])
