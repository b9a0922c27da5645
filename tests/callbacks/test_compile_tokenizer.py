import pytest
import torch
from builders import metric, run_halation

from halation.callbacks import Callback, CompileTokenizer, MFUCallback


class Spy(Callback):
    """Notes the step counts at which the tokenizer is asked to compile."""

    def on_train_start(self, model, iteration):
        self.calls = []
        model.tokenizer.compile = lambda dynamic, output_dir: self.calls.append((self.trainer.iteration, dynamic))


def test_it_acts_once_after_steps_of_this_process(train):
    spy = Spy()
    train("trainer.max_iter=6", callbacks=[spy, CompileTokenizer()])
    assert spy.calls == []
    train("trainer.grad_accum_iter=2", callbacks=[spy, CompileTokenizer(True, 2, dynamic=None)])
    assert spy.calls == [(8, None)]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_torchscript_tokenizer_is_left_alone(caplog):
    model, callback = torch.nn.Module(), CompileTokenizer(True, 0)
    model.tokenizer = torch.jit.trace(torch.nn.Identity(), torch.ones(1))
    callback.on_train_start(model)
    for iteration in (0, 0, 1):
        callback.on_training_step_start(model, {}, iteration)
    assert caplog.text.count("TorchScript") == 1


def test_a_missing_compiler_is_refused_at_the_start(config_path, run):
    options = (f"job.path_local={run}", "callbacks.compile_tokenizer.enabled=true")
    result = run_halation("train", config_path, *options, env={"CXX": "no-such-compiler"})
    assert result.returncode == 2 and "needs a C++ compiler" in result.stderr and not run.exists()


@pytest.mark.slow
def test_a_compiled_run_resumes_within_rounding_and_keeps_compile_out_of_mfu(train, finished_run):
    for max_iter in (6, 12):
        run = train(f"trainer.max_iter={max_iter}", callbacks=[CompileTokenizer(True, 2), MFUCallback(6, hit_thres=0)])
    assert metric(run, "train/loss") == pytest.approx(metric(finished_run, "train/loss"), rel=1e-5)
    assert metric(run, "mfu/steps_in_window") == {6: 6, 12: 6}
    assert metric(run, "time/compile")[6] > 0
