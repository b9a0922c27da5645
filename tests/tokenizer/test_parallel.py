"""Parallel encodes on real processes. A launch is slow, so each one measures many things for the tests to judge."""

import logging
from functools import partial
from logging.handlers import BufferingHandler
from multiprocessing import get_context

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from oracles import counted_flops, diffusers_vae, peak_bytes, random_pixels, relative_error
from ranks import run_on_ranks

from halation import HalationError, encode_parallel, load_tokenizer
from halation.geometry import Size
from halation.tokenizer.parallel import ParallelEncoder
from halation.tokenizer.ring import deal
from halation.tokenizer.tuned.kernels import TunedKernels

MODES = ("ring", "halo")
VERSIONS = ("2.1", "2.2")
LENGTHS = (1, 3, 21, 65, 96)  # latents
SIZE = Size(32, 16)


def clip(latents, batch=1, size=SIZE):
    return random_pixels(batch, 4 * latents - 3, size.height, size.width).double()


def distance(actual, expected):
    assert actual.shape == expected.shape and actual.dtype == expected.dtype
    return float((actual - expected).abs().max())


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = {version: tmp_path_factory.mktemp("vae") for version in VERSIONS}
    for version, folder in folders.items():
        vae = diffusers_vae(version, width=4, dim_mult=[1, 1, 2, 2])
        # With weights at their first scale, what the farthest frames add is lost in float64's rounding.
        for name, weight in vae.encoder.named_parameters():
            if weight.ndim == 5 and name.endswith("weight") and weight.shape[2] == 3:
                weight[:, :, 0] *= 6
        vae.save_pretrained(folder)
    return folders


@pytest.fixture(scope="module")
def expected(folders):
    tokenizers = {version: load_tokenizer(folder, torch.float64) for version, folder in folders.items()}
    return {(version, length): tokenizers[version].encode(clip(length)) for version in VERSIONS for length in LENGTHS}


def encode_every_length(folders):
    tokenizers = {version: load_tokenizer(folder, torch.float64) for version, folder in folders.items()}
    cases = [(version, length, mode) for version in VERSIONS for length in LENGTHS for mode in MODES]
    return {case: encode_parallel(tokenizers[case[0]], clip(case[1]), mode=case[2]) for case in cases}


def encode_with_short_halos(tokenizer):
    log, handler, results = logging.getLogger("halation"), BufferingHandler(100), {}
    log.addHandler(handler)
    for halo in (26, 27):
        latents = encode_parallel(tokenizer, clip(65), mode="halo", halo_latents=halo)
        results[halo] = latents, [record.getMessage() for record in handler.buffer]
        handler.flush()
    log.removeHandler(handler)
    return results


def encode_own_frames(tokenizer, mode, latents):
    encoder, pixels = ParallelEncoder(tokenizer, dist.group.WORLD, mode, halo_latents=28), clip(latents)
    answers, frames = get_context("fork").SimpleQueue(), pixels.shape[2]
    worker = get_context("fork").Process(target=lambda: answers.put(encoder.frames_needed(SIZE, frames)))
    worker.start()
    needed, results = answers.get(), []
    worker.join()
    counted = counted_flops(lambda: results.append(encoder.encode(pixels[:, :, needed], frames)))
    return results[0]._asdict() | {"needed": needed, "counted": counted}


def encode_with_blocking_messages(tokenizer):
    """Each message ends before the next begins, and a send ends only when it is received: NCCL at its strictest."""
    post = dist.batch_isend_irecv

    def post_and_wait(batch):
        for work in post(batch):
            work.wait()
        return []

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "batch_isend_irecv", post_and_wait)
        return encode_parallel(tokenizer, clip(21))


def make_mistakes(folders):
    """Rank 1 alone makes each one."""
    tokenizer, tight = (load_tokenizer(folders["2.1"], torch.float64) for _ in range(2))
    tight.memory_budget = 1
    right = {"tokenizer": tokenizer, "pixels": clip(3)}
    mistakes = {
        "length": {"pixels": clip(4)},
        "batch": {"pixels": clip(3, batch=2)},
        "mode": {"mode": "halo"},
        "unknown mode": {"mode": "rings"},
        "frames": {"pixels": clip(3)[:, :, 1:]},
        "weights": {"tokenizer": load_tokenizer(folders["2.2"], torch.float64)},
        "dtype": {"tokenizer": load_tokenizer(folders["2.1"])},
    }
    is_wrong = dist.get_rank() == 1
    calls = {name: partial(encode_parallel, **right | (wrong if is_wrong else {})) for name, wrong in mistakes.items()}
    calls["halo"] = partial(encode_parallel, **right, mode="halo", halo_latents=28 + is_wrong)
    encoder = ParallelEncoder(tokenizer, dist.group.WORLD)
    calls["own frames"] = partial(encoder.encode, clip(3)[:, :, encoder.frames_needed(SIZE, 9)[is_wrong:]], 9)
    uneven = ParallelEncoder(tight if is_wrong else tokenizer, dist.group.WORLD)
    calls["budget"] = partial(uneven.encode_whole, clip(3))
    messages = {}
    for name, call in calls.items():
        with pytest.raises(HalationError) as raised:
            call()
        messages[name] = str(raised.value)
    return messages


def measure_memory(folder):
    tokenizer, size = load_tokenizer(folder), Size(64, 64)

    def peak(latents, batch=1):
        pixels = clip(latents, batch, size).float()
        return peak_bytes(lambda: encode_parallel(tokenizer, pixels))

    peaks = {"short": peak(1 + 2 * 8), "long": peak(1 + 6 * 8), "batch": peak(9, batch=3)}
    tokenizer.memory_budget = peaks["budget"] = 200 * 64 * 64 * 4 * 4
    return peaks | {"tight": peak(9, batch=3)}


def encode_with_unequal_budgets(folder):
    tokenizer = load_tokenizer(folder, torch.float64)
    tokenizer.memory_budget = own = (2**30, 1)[dist.get_rank()]
    error = relative_error(encode_parallel(tokenizer, clip(3)), tokenizer.encode(clip(3)))
    return error, tokenizer.memory_budget == own


def on_two(folders):
    tokenizer = load_tokenizer(folders["2.1"], torch.float64)
    return {
        "mistakes": make_mistakes(folders),  # first, so that all else shows the group to be sound afterwards
        "lengths": encode_every_length(folders),
        "budgets": encode_with_unequal_budgets(folders["2.1"]),
        "halos": encode_with_short_halos(tokenizer),
        "blocking": encode_with_blocking_messages(tokenizer),
        "memory": measure_memory(folders["2.1"]),
        "bfloat16": encode_parallel(load_tokenizer(folders["2.1"], torch.bfloat16), clip(3)),
    }


def on_three(folders):
    tokenizer = load_tokenizer(folders["2.1"], torch.float64)
    results = {"lengths": encode_every_length(folders), "blocking": encode_with_blocking_messages(tokenizer)}
    for name, budget in (("whole", tokenizer.memory_budget), ("tight", 1)):
        tokenizer.memory_budget = budget
        results[name] = {mode: encode_parallel(tokenizer, clip(8, batch=3), mode=mode) for mode in MODES}
    return results


def on_four(folders):
    tokenizer = load_tokenizer(folders["2.1"], torch.float64)
    halves, parity = [dist.new_group([0, 2]), dist.new_group([1, 3])], dist.get_rank() % 2
    with pytest.raises(HalationError, match="that this rank belongs to"):
        encode_parallel(tokenizer, clip(3), halves[1 - parity])
    return {
        "lengths": encode_every_length(folders),
        "halves": [encode_parallel(tokenizer, clip((3, 21)[parity]), halves[parity], mode) for mode in MODES],
        "own": {(mode, length): encode_own_frames(tokenizer, mode, length) for mode in MODES for length in (3, 96)},
    }


@pytest.fixture(scope="module")
def two(folders):
    return run_on_ranks(2, on_two, folders)


@pytest.fixture(scope="module")
def three(folders):
    return run_on_ranks(3, on_three, folders)


@pytest.fixture(scope="module")
def four(folders):
    return run_on_ranks(4, on_four, folders)


@pytest.mark.parametrize("launch", ["two", "three", "four"])
@pytest.mark.parametrize("mode", MODES)
def test_every_rank_gets_the_latents_of_one_process(request, expected, launch, mode):
    for rank in request.getfixturevalue(launch):
        for (version, length), latents in expected.items():
            assert distance(rank["lengths"][version, length, mode], latents) < 1e-12


def test_a_halo_of_26_is_not_exact_and_says_so(two, expected):
    for rank in two:
        (short, warnings), (enough, no_warnings) = rank["halos"][26], rank["halos"][27]
        assert distance(short, expected["2.1", 65]) > 1e-9 and len(warnings) == 1 and "use 27 or more" in warnings[0]
        assert distance(enough, expected["2.1", 65]) < 1e-12 and not no_warnings


def test_the_ring_cannot_deadlock_when_messages_block(two, three, expected):
    assert all(distance(rank["blocking"], expected["2.1", 21]) < 1e-12 for rank in two + three)


@pytest.mark.parametrize("budget", ["whole", "tight"])
def test_a_batch_goes_whole_or_in_chunks_of_one_clip_and_one_latent(three, folders, budget):
    latents = load_tokenizer(folders["2.1"], torch.float64).encode(clip(8, batch=3))
    assert all(distance(rank[budget][mode], latents) < 1e-12 for rank in three for mode in MODES)


def test_16_bit_latents_are_gathered(two, expected):
    assert all(rank["bfloat16"].dtype == torch.bfloat16 for rank in two)
    assert all(relative_error(rank["bfloat16"], expected["2.1", 3]) < 0.1 for rank in two)


def test_subgroups_encode_different_clips_side_by_side(four, expected):
    for rank, length in zip(four, (3, 21, 3, 21), strict=True):
        assert all(distance(latents, expected["2.1", length]) < 1e-12 for latents in rank["halves"])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("length", [3, 96])
def test_a_rank_needs_only_its_own_frames_and_reports_its_flops(four, folders, expected, mode, length):
    ranks = [rank["own"][mode, length] for rank in four]
    for rank in ranks:
        assert distance(rank["latents"], expected["2.1", length]) < 1e-12
        assert rank["needed"] == sorted(set(rank["needed"]))
        assert rank["flops"] + rank["repeated_flops"] == rank["counted"]
    assert (ranks[-1]["needed"] == []) == (length == 3)
    alone = load_tokenizer(folders["2.1"], torch.float64).encode_and_count(clip(length))[1]
    assert sum(rank["flops"] for rank in ranks) == alone


def test_the_ring_repeats_nothing_and_is_balanced(four, folders):
    quarter = counted_flops(lambda: load_tokenizer(folders["2.1"], torch.float64).encode(clip(96))) / 4
    ring, halo = ([rank["own"][mode, 96] for rank in four] for mode in MODES)
    assert sorted(frame for rank in ring for frame in rank["needed"]) == list(range(381))
    assert sum(rank["counted"] for rank in ring) == 4 * quarter
    assert max(rank["counted"] for rank in ring) <= 1.02 * quarter
    assert max(rank["counted"] for rank in halo) == pytest.approx(2.19 * quarter, rel=0.01)


def test_the_rings_memory_is_flat_and_within_the_budget(two):
    for peaks in (rank["memory"] for rank in two):
        assert 0 < peaks["long"] <= 1.02 * peaks["short"]
        assert peaks["tight"] <= peaks["budget"] < peaks["batch"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("length", "[1, 3, 9, 16, 32] on rank 0 of the group and [1, 3, 13, 16, 32] on rank 1"),
        ("batch", "[2, 3, 9, 16, 32] on rank 1"),
        ("mode", "the mode is ring on rank 0 of the group and halo on rank 1"),
        ("unknown mode", "'ring' or 'halo', not 'rings'"),
        ("frames", "4n+1 frames, not 8"),
        ("weights", "fingerprint"),
        ("dtype", "torch.float32 on rank 1"),
        ("budget", "memory_budget"),
        ("halo", "halo_latents is 28 on rank 0 of the group and 29 on rank 1"),
        ("own frames", "rank 1 encodes 4, and was given 3"),
    ],
)
def test_one_ranks_mistake_is_an_error_on_all(two, mistake, message):
    assert all(message in rank["mistakes"][mistake] for rank in two)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("length", [1, 6])
def test_with_no_process_group_it_is_a_plain_encode(tokenizer_path, mode, length):
    tokenizer, pixels = load_tokenizer(tokenizer_path), clip(length, batch=2)
    assert torch.equal(encode_parallel(tokenizer, pixels, mode=mode, halo_latents=0), tokenizer.encode(pixels))


@given(latents=st.integers(0, 300), ranks=st.integers(2, 9), longest=st.sampled_from([4, 8, 16]))
def test_the_rings_chunks_tile_the_clip_evenly(latents, ranks, longest):
    chunks = deal(1 + 4 * latents, ranks, longest)
    assert [frame for chunk in chunks for frame in chunk] == list(range(1, 1 + 4 * latents))
    assert all(len(chunk) in range(4, longest + 1, 4) for chunk in chunks)
    shares = [sum(map(len, chunks[rank::ranks])) for rank in range(ranks)]
    assert max(shares) - min(shares) <= 4


def encode_tuned(folder, store):
    TunedKernels._fastest = lambda self, x, conv, options: options[-1]  # whatever this machine's timings
    tokenizer = load_tokenizer(folder).compile(dynamic=True, output_dir=store)
    encoders = {mode: ParallelEncoder(tokenizer, dist.group.WORLD, mode) for mode in MODES}
    pixels = clip(14, size=Size(32, 32))
    return {mode: encoder.encode_whole(pixels) for mode, encoder in encoders.items()}, tokenizer.fallbacks


@pytest.mark.slow
def test_both_modes_run_the_tuned_path(tmp_path):
    diffusers_vae("2.1", width=64, dim_mult=[1, 1, 2, 2], num_res_blocks=1).save_pretrained(tmp_path / "vae")
    latents, flops = load_tokenizer(tmp_path / "vae").encode_and_count(clip(14, size=Size(32, 32)))
    ranks = run_on_ranks(2, encode_tuned, tmp_path / "vae", tmp_path, timeout_s=1500)
    assert [fallbacks for _, fallbacks in ranks] == [0, 0]
    for mode in MODES:
        first, second = (results[mode] for results, _ in ranks)
        assert torch.equal(first.latents, second.latents) and relative_error(first.latents, latents) < 1e-4
        assert first.flops + second.flops < 0.8 * flops  # Only Winograd's transforms save multiplies.


def test_ranks_with_unequal_budgets_take_the_smallest_for_the_call(two):
    assert all(error < 1e-12 and is_restored for error, is_restored in (rank["budgets"] for rank in two))
