"""Building the tuned encoder ahead of time: packages, strategies, and a comparison with the eager encoder."""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from halation.geometry import TEMPORAL_FACTOR, Size
from halation.tokenizer.kernels import Kernels
from halation.tokenizer.stream import Plan, Stepped, stream
from halation.tokenizer.tuned.kernels import TunedKernels
from halation.tokenizer.tuned.packages import build_package, load_package
from halation.tokenizer.tuned.passes import RECIPES, Passes, differs
from halation.tokenizer.tuned.ranks import Ranks
from halation.tokenizer.tuned.store import Store
from halation.tokenizer.tuned.strategy import MIN_CHANNELS
from halation.tokenizer.vae import WanVAE

# Relative distances from the eager encoder. In 16 bits that is itself some way from the exact result.
_TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}

log = logging.getLogger(__name__)


class Bucket(NamedTuple):
    size: Size
    clips: int
    chunk_frames: int  # 0 for pictures
    piece_bytes: int
    shortest_piece: int


def build_ahead(vae: WanVAE, buckets: Sequence[Bucket], store: Store, ranks: Ranks) -> tuple[TunedKernels, set[Size]]:
    """The kernels, and the sizes at which they proved wrong."""
    kernels = TunedKernels(_load_passes(vae, store, ranks), store, vae.shape)
    records = {bucket: f"bucket_{bucket.size}_{_digest(vae, bucket)}.json" for bucket in buckets}

    def settle() -> tuple[dict[str, str], list[Bucket]]:
        """The strategies of every bucket, and the buckets that no earlier process has verified."""
        stored = {bucket: store.get(name) for bucket, name in records.items()}
        for record in filter(None, stored.values()):
            kernels.choices |= json.loads(record)
        new = [bucket for bucket in buckets if not stored[bucket]]
        for bucket in new:
            for _ in _encode_noise(vae, bucket, kernels):
                pass
        return kernels.choices, new

    # Timings differ from rank to rank, and results would differ with them, so one rank chooses for all.
    kernels.choices, unverified = ranks.from_first(settle)
    for bucket, right in (verdicts := ranks.share(unverified, lambda bucket: _verify(vae, bucket, kernels))).items():
        if not right:
            kernels.passes.note_fallback(f"The tuned encoder disagrees with the eager one at {bucket.size}")
        elif not kernels.passes.fallbacks:
            store.put(records[bucket], json.dumps(kernels.choices).encode())
    return kernels, {bucket.size for bucket, right in verdicts.items() if not right}


def _load_passes(vae: WanVAE, store: Store, ranks: Ranks) -> Passes:
    weight = vae.quant_conv.weight
    widest = max(*vae.shape.encoder_widths, *vae.shape.decoder_widths)
    names = [name for name, recipe in RECIPES.items() if widest >= MIN_CHANNELS or not recipe.tile]

    def obtain(name: str) -> bytes | str:
        """The package, or why there is none."""
        if stored := store.get(f"{name}.pt2"):
            return stored
        log.info("Compiling the tokenizer's pass %s.", name)
        try:
            return store.put(f"{name}.pt2", build_package(name, weight.dtype, weight.device))
        except Exception as error:  # Export, Inductor and the C++ compiler have no common base class.
            return _brief(error)

    # Ranks exchange packages only with ranks whose machine and software are the same as theirs.
    shared = ranks.share(names, lambda name: (store.folder.name, obtain(name)))
    compiled, faults = {}, []
    for name, (kind, theirs) in shared.items():
        package = theirs if kind == store.folder.name else obtain(name)
        if isinstance(package, str):
            faults.append(f"The pass {name} did not compile ({package})")
            continue
        try:
            compiled[name] = load_package(store.put(f"{name}.pt2", package), weight.device)
        except RuntimeError as error:
            faults.append(f"The package {name} in {store.folder} did not load ({_brief(error)})")
    passes = Passes(compiled)
    for fault in faults:
        passes.note_fallback(fault)
    return passes


def _brief(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _digest(vae: WanVAE, bucket: Bucket) -> str:
    return hashlib.sha256(repr((vae.shape, bucket)).encode()).hexdigest()[:16]


def _encode_noise(vae: WanVAE, bucket: Bucket, kernels: Kernels) -> Iterator[Stepped]:
    """The first frame, then a chunk of every length that a clip can end with: for video, three chunks at least."""
    later = list(range(bucket.chunk_frames, 0, -TEMPORAL_FACTOR))
    lengths = [1, *later * (2 if len(later) == 1 else 1)]
    pixels = vae.quant_conv.weight.new_empty(bucket.clips, 3, sum(lengths), bucket.size.height, bucket.size.width)
    pixels.uniform_(-1, 1, generator=torch.Generator(pixels.device))
    return stream(
        vae.encode_step, pixels, lengths, Plan(kernels, bucket.piece_bytes, bucket.shortest_piece, owns_state=True)
    )


def _verify(vae: WanVAE, bucket: Bucket, kernels: TunedKernels) -> bool:
    """State is compared too: a compiler can get a chunk's latents right and what it leaves for the next one wrong."""
    log.info("Checking the tuned encoder against the eager one at %s.", bucket.size)
    tolerance = _TOLERANCES[vae.quant_conv.weight.dtype]
    for tuned, eager in zip(_encode_noise(vae, bucket, kernels), _encode_noise(vae, bucket, Kernels()), strict=True):
        pairs = [(tuned.output, eager.output), *((tuned.state[layer], kept) for layer, kept in eager.state.items())]
        if any(differs(actual, expected, tolerance) for actual, expected in pairs):
            return False
    return True
