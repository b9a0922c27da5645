"""MFU on real runs. Sleeps give steps a known least length; no test asks the machine to be fast."""

import time
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
from builders import metric, metric_rows
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from halation.callbacks import Callback, EveryN, HardwareTarget, MFUCallback
from halation.callbacks.hardware import listed_target
from halation.flops import Work

QUIET = ("trainer.validation_iter=0", "trainer.max_iter=4", "trainer.save_iter=99")


def mfu(every_n=4, hit_thres=0, **options):
    return MFUCallback(every_n, hit_thres=hit_thres, hardware_target=HardwareTarget("toy", 0.5), **options)


@pytest.fixture
def report(train, tmp_path):
    def report(*overrides, before=(), **options):
        run = train(*QUIET, *overrides, callbacks=[*before, mfu(**options)], run=tmp_path / f"run{time.monotonic_ns()}")
        return metric_rows(run)[-1]

    return report


class Stopwatch(Callback):
    def __init__(self):
        self.ends = {}

    def on_training_step_start(self, model, data_batch, iteration):
        time.sleep(0.2)

    def on_training_step_end(self, model, data_batch, output_batch, loss, iteration):
        self.ends[iteration] = time.perf_counter()


class Counter(Callback):
    """PyTorch's count of the last step. It sees attention only in the math backend."""

    def on_training_step_end(self, model, data_batch, output_batch, loss, iteration):
        if iteration == 3:
            self.stack = ExitStack()
            self.stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            self.counter = self.stack.enter_context(FlopCounterMode(display=False))
        elif iteration == 4:
            self.stack.close()

    def on_training_step_batch_end(self, model, data_batch, output_batch, loss, iteration):
        if iteration == 3:  # The step's end comes after its save, which makes a forward pass of its own.
            self.flops = self.counter.get_total_flops()


class Rewrite(Callback):
    def __init__(self, change):
        self.change = change

    def on_training_step_batch_end(self, model, data_batch, output_batch, loss, iteration):
        output_batch["work"] = self.change(output_batch["work"])


@pytest.mark.parametrize("accumulation", [1, 4])
def test_flops_equal_pytorchs_count_of_a_step(report, accumulation):
    row = report(f"trainer.grad_accum_iter={accumulation}", before=[counter := Counter()])
    assert row["mfu/avg_flops_per_step"] == counter.flops
    achieved = counter.flops / row["mfu/avg_time_per_step_s"] / 1e12
    assert (row["mfu/achieved_tflops_per_gpu"], row["mfu/toy"]) == pytest.approx((achieved, achieved / 0.5))


def test_the_first_window_has_as_many_steps_of_time_as_of_work(train):
    # A fifth step takes the last save, which the stopwatch would count and the window leaves out.
    run = train(*QUIET, "trainer.max_iter=5", callbacks=[watch := Stopwatch(), mfu(hit_thres=2)])
    (row,) = (row for row in metric_rows(run) if "mfu/steps_in_window" in row)
    assert row["mfu/steps_in_window"] == 2
    assert row["mfu/avg_time_per_step_s"] == pytest.approx((watch.ends[4] - watch.ends[2]) / 2, rel=0.1)


def test_warm_up_starts_again_in_each_process(train):
    train("trainer.max_iter=7", callbacks=[mfu(3, hit_thres=3)])
    assert metric(train(callbacks=[mfu(3, hit_thres=3)]), "mfu/steps_in_window") == {6: 3, 12: 2}


def test_every_micro_batch_counts_and_not_only_the_last(report):
    sizes = iter([1, 2, 3, 10] * 4)
    uneven = Rewrite(lambda work: Work(forward_flops=next(sizes)))
    assert report("trainer.grad_accum_iter=4", before=[uneven])["mfu/avg_flops_per_step"] == 16


def test_the_vae_share_does_not_change_with_accumulation(report):
    whole, split, without = report(), report("trainer.grad_accum_iter=4"), report(include_vae_encoder=False)
    share = 100 * (1 - without["mfu/avg_flops_per_step"] / whole["mfu/avg_flops_per_step"])
    assert whole["mfu/vae_flops_percentage"] == split["mfu/vae_flops_percentage"] == pytest.approx(share)
    assert without["mfu/vae_flops_percentage"] == 0 < share


def test_recomputation_is_hardware_work_and_not_model_work(report):
    plain, row = report(), report("model.activation_checkpointing.mode=full", before=[counter := Counter()])
    assert row["mfu/avg_flops_per_step"] == plain["mfu/avg_flops_per_step"] and plain["hfu/toy"] == plain["mfu/toy"]
    assert row["hfu/toy"] / row["mfu/toy"] == pytest.approx(counter.flops / row["mfu/avg_flops_per_step"])
    assert row["hfu/toy"] > row["mfu/toy"]


def test_zero_flops_give_zeros(report):
    row = report(before=[Rewrite(lambda work: Work())])
    assert row["mfu/toy"] == row["mfu/vae_flops_percentage"] == 0


def test_the_backward_ratio_and_padding(report):
    work = Work(forward_flops=100, backward_flops=200)
    padded = [Rewrite(lambda _: replace(work, padding_flops=25))]
    assert report(before=padded, backwardpass_ratio=1)["mfu/avg_flops_per_step"] == 200
    assert report(before=padded, include_padding=False)["mfu/avg_flops_per_step"] == 225


def test_occasional_work_is_in_the_time_shares_but_not_in_the_window(report):
    class Slow(EveryN):
        def every_n_impl(self, *arguments):
            time.sleep(1)

    watch = Stopwatch()
    row = report("trainer.save_iter=1", before=[Slow(2), watch], hit_thres=1)
    wall, window = watch.ends[4] - watch.ends[1], 3 * row["mfu/avg_time_per_step_s"]
    assert 3 * 0.2 <= window <= wall - 2 - 0.9 * row["time/saving"] * wall
    shares = {key: value for key, value in row.items() if key.startswith("time/")}
    assert sum(shares.values()) == pytest.approx(1)
    assert min(shares[f"time/{name}"] for name in ("data_wait", "tokenizer", "model", "optimizer", "saving")) > 0


def test_a_step_that_compiles_is_left_out(report):
    class Compiles(Callback):
        def on_training_step_start(self, model, data_batch, iteration):
            if iteration == 2:
                torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))

    row = report(before=[Compiles()])
    assert row["mfu/steps_in_window"] == 3 and row["time/compile"] > 0


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 NVL", 835),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H200", 989),
        ("NVIDIA B200", 2250),
        ("NVIDIA GB200", 2250),
        ("AMD Instinct MI300X", 1300),
        ("NVIDIA GeForce RTX 4090", None),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA H200 NVL", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
    ],
)
def test_each_gpu_has_its_own_peak_or_none(name, peak):
    assert getattr(listed_target(name, torch.bfloat16), "peak_tflops", None) == peak
    assert listed_target(name, torch.float32) is None


def test_an_unlisted_device_is_measured_and_named_so(train):
    row = metric_rows(train(*QUIET, "callbacks.mfu={every_n: 4, hit_thres: 1}"))[-1]
    (key,) = (key for key in row if key.startswith("mfu/") and key.endswith("_float32_measured"))
    assert 0 < row[key] < 1
