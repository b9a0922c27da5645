"""Encode the samples that a latent cache lacks."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import numpy as np
import torch

from halation import files
from halation.data.cache import LatentCache, WindowCache, check_entry
from halation.data.dataset import Dataset
from halation.data.pixels import encode_clips, to_pixels
from halation.data.prefetch import prefetched
from halation.data.records import Note
from halation.data.samples import Sample
from halation.data.scan import reason_in
from halation.devices import missing_for_compile
from halation.errors import HalationError
from halation.flops import compute_wan_vae_encoder_flops
from halation.media import Source
from halation.parallel.world import World
from halation.terminal import progress
from halation.tokenizer import WanTokenizer
from halation.transfers import to_device

MAX_WINDOW_PIXELS = 2**29  # 6 GiB as floats

PIXELS_PER_CALL, CLIPS_PER_CALL = 2**22, 64
# This is about a minute of work, which is how long the tuned path takes to compile.
_WORTH_COMPILING_FLOPS = {"cpu": 10**13, "cuda": 10**16}

# It takes uint8 [T,H,W,3] of some windows, each with its sample, and gives what the cache keeps of each.
Encode = Callable[[list[tuple[Sample, torch.Tensor]]], Iterable[torch.Tensor]]
_Only = Callable[[Sample], list[int] | None]  # the frames of a window that are read, or None for all
_Read = tuple[Path, np.ndarray | HalationError]  # an entry, and the frames of one of its windows

log = logging.getLogger(__name__)


@dataclass
class Filled:
    """The outcome for each media file, over all ranks. A file counts as reused only if all its samples are."""

    encoded: set[Source] = field(default_factory=set)
    reused: set[Source] = field(default_factory=set)
    failed: list[Note] = field(default_factory=list)


def fill_cache(
    cache: LatentCache,
    dataset: Dataset,
    tokenizer: WanTokenizer,
    world: World,
    *,
    threads: int,
    check_values: bool,
    tuned: bool | None = None,
) -> Filled:
    """Encode the missing latents. If `tuned` is None, the amount of work decides it."""

    def encode(read: list[tuple[Sample, torch.Tensor]]) -> list[torch.Tensor]:
        return encode_clips(tokenizer, [to_pixels(to_device(clip, tokenizer.device)) for _, clip in read])[0]

    def encoding(samples: list[Sample]) -> AbstractContextManager[Encode]:
        tune(tokenizer, samples, tuned, cache.folder)
        return nullcontext(encode)

    return fill_entries(cache, dataset, world, encoding, lambda _: None, threads=threads, check_values=check_values)


def fill_entries(
    cache: WindowCache,
    dataset: Dataset,
    world: World,
    encoding: Callable[[list[Sample]], AbstractContextManager[Encode]],
    only: _Only,
    *,
    threads: int,
    check_values: bool,
) -> Filled:
    """Make the missing entries, split among the ranks. A rank that has work enters `encoding` with its samples."""
    if world.rank == 0:
        files.remove_abandoned(cache.folder)
    entries: dict[Path, list[Sample]] = {}
    for sample in (sample for sample in dataset.samples if not sample.fault):
        entries.setdefault(cache.path(sample), []).append(sample)
    paths = list(entries)
    with progress("Checking the cache", len(paths[world.rank :: world.size])) as advance:
        absent = []
        for index in range(world.rank, len(paths), world.size):
            absent += [] if _is_sound(paths[index], check_values) else [index]
            advance()
    # The missing entries are split again, so that every rank has work after a restart too.
    missing = [paths[index] for index in sorted(index for part in world.gather(absent) for index in part)]
    mine = {path: entries[path][0] for path in missing[world.rank :: world.size]}
    if missing and world.rank == 0:
        log.info("Encoding %d of %d entries into %s.", len(missing), len(paths), cache.folder)
        if len(missing) == len(paths) and not cache.is_empty:
            log.info("Those already there are of other files, weights, dtype, size, frames, fps or windows.")
    failed = []
    if mine:
        cache.prepare()
        with encoding(list(mine.values())) as encode:
            failed = _encode(cache, mine, encode, only, threads)
    faults = {path: fault for part in world.gather(failed) for path, fault in part}

    filled = Filled()
    for path in missing:
        if path in faults:
            filled.failed += [Note(str(sample.record.source), faults[path]) for sample in entries[path]]
        else:
            filled.encoded.update(sample.record.source for sample in entries[path])
    kept = entries.keys() - set(missing)
    filled.reused = {sample.record.source for path in kept for sample in entries[path]} - filled.encoded
    return filled


def _is_sound(path: Path, values: bool) -> bool:
    if not path.exists():
        return False
    try:
        check_entry(path, values=values)
    except HalationError as error:
        log.warning("%s; it will be encoded again.", error)
        return False
    return True


def tune(tokenizer: WanTokenizer, samples: list[Sample], tuned: bool | None, folder: Path) -> None:
    if tuned is None:
        flops = sum(
            compute_wan_vae_encoder_flops(len(each.starts), each.frames, *each.size[::-1], tokenizer.vae.shape)
            for each in samples
        )
        tuned = flops > _WORTH_COMPILING_FLOPS.get(tokenizer.device.type, 0)
        if tuned and (missing := missing_for_compile(tokenizer.device)):
            log.warning("The tokenizer runs eagerly, because compiling it needs %s.", missing)
            return
    if tuned:
        log.info("Compiling the tokenizer.")
        tokenizer.compile(dynamic=True, output_dir=folder)


def _encode(
    cache: WindowCache, entries: dict[Path, Sample], encode: Encode, only: _Only, threads: int
) -> list[tuple[Path, str]]:
    """Write each entry as soon as its last window is encoded. Return the entries that failed, with the reasons."""
    faults: dict[Path, str] = {}
    begun: dict[Path, list[torch.Tensor]] = {}

    def read(job: tuple[Path, range]) -> list[_Read]:
        path, windows = job
        try:
            if path in faults:
                raise HalationError(faults[path])
            return [(path, clip) for clip in _read(entries[path], windows, only)]
        except HalationError as error:
            return [(path, error)] * len(windows)

    jobs = [(path, windows) for path, sample in entries.items() for windows in sample.runs(PIXELS_PER_CALL)]
    with progress("Encoding", sum(len(windows) for _, windows in jobs)) as advance:
        for group in _groups(chain.from_iterable(prefetched(read, jobs, threads))):
            sound = [(entries[path], torch.from_numpy(clip)) for path, clip in group if isinstance(clip, np.ndarray)]
            latents = iter(encode(sound))
            for path, clip in group:
                sample, windows = entries[path], begun.setdefault(path, [])
                if isinstance(clip, HalationError):
                    faults.setdefault(path, reason_in(clip, sample.record.source))
                elif (encoded := next(latents).cpu()).isfinite().all():
                    windows.append(encoded)
                else:
                    faults.setdefault(path, "its latents are not finite; try another dtype")
                if path in faults:
                    del begun[path]
                elif len(windows) == len(sample.starts):
                    cache.write(sample, path, torch.stack(begun.pop(path)))
                advance()
    return list(faults.items())


def _read(sample: Sample, windows: range, only: _Only) -> Sequence[np.ndarray]:
    if sample.frames * sample.size.width * sample.size.height > MAX_WINDOW_PIXELS:
        raise HalationError(f"{sample.frames} frames of {sample.size} are too many at once; set the frames or the size")
    return sample.read_run(windows, only(sample))


def _groups(reads: Iterator[_Read]) -> Iterator[list[_Read]]:
    """Group small clips, so that each call of the encoder keeps the device busy."""
    group, pixels = [], 0
    for path, clip in reads:
        group.append((path, clip))
        pixels += clip.size // 3 if isinstance(clip, np.ndarray) else 0
        if pixels >= PIXELS_PER_CALL or len(group) == CLIPS_PER_CALL:
            yield group
            group, pixels = [], 0
    if group:
        yield group
