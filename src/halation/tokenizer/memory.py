"""How much of a batch goes through the VAE at once: as much as helps its speed, within a memory budget."""

from typing import NamedTuple

import torch

from halation.geometry import TEMPORAL_FACTOR, Size, VAEShape

DEFAULT_BUDGET = 16 * 2**30

# Four latent frames fill a Winograd tile in the deepest stage; a longer chunk gains nothing.
_CHUNK_FRAMES = 4 * TEMPORAL_FACTOR
# On a CPU, larger tensors leave the cache, and malloc maps fresh pages for each one. A GPU wants large ones, but
# Triton's indices end at 2^31 elements.
_CPU_PIECE_BYTES, _GPU_PIECE_BYTES = 12 * 2**20, 256 * 2**20


class _Needs(NamedTuple):
    """Peak memory in frames of the outermost stage's activation, as profiled with uncompiled passes."""

    still: float  # for a single picture
    state: float
    piece: float  # for each frame of a piece
    chunk: float  # for each frame of a chunk


_ENCODER = _Needs(still=11, state=22, piece=9, chunk=1.1)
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


def choose_sizes(shape: VAEShape, size: Size, frames: int, like: torch.Tensor, budget: int, *, decoding: bool) -> Sizes:
    """The fastest sizes that fit the budget, or else the smallest. `like` gives the dtype and the device."""
    needs, width = (_DECODER, shape.decoder_width) if decoding else (_ENCODER, shape.width)
    frame = size.width * size.height // shape.patch**2 * width * like.itemsize
    ideal = _CPU_PIECE_BYTES if like.is_cpu else _GPU_PIECE_BYTES
    if frames == 1:
        clips = max(min(ideal // frame, int(budget / (needs.still * frame))), 1)
        return Sizes(clips, _CHUNK_FRAMES, 4, ideal, int(clips * needs.still * frame))

    def sizes(clips: int, chunk: int, piece: int) -> Sizes:
        is_small = clips == 1 and width * piece * size.height // shape.patch <= _UNFOLDED_UP_TO
        unfolded = 27 * (1 + decoding) if like.is_cpu and (is_small or like.dtype == torch.float64) else 0
        peak = clips * frame * (needs.state + piece * (needs.piece + unfolded) + chunk * needs.chunk)
        return Sizes(clips, chunk, min(piece, 4), clips * frame * piece, int(peak))

    fitting = ideal // frame
    options = [sizes(clips, _CHUNK_FRAMES, _CHUNK_FRAMES) for clips in range(fitting // _CHUNK_FRAMES, 0, -1)]
    options += [sizes(1, _CHUNK_FRAMES, piece) for piece in (8, 4) if piece <= max(fitting, 4)]
    options += [sizes(1, 8, 4), sizes(1, 4, 4), sizes(1, _CHUNK_FRAMES, 2), sizes(1, 8, 2), sizes(1, 4, 2)]
    return next((option for option in options if option.peak_bytes <= budget), options[-1])
