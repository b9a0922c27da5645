import re
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import pytest
from builders import metric, run_halation, start_halation

ACCURACY = Path(__file__).parents[2] / "benchmarks/sample_accuracy.py"


@pytest.mark.slow
def test_the_demo_draws_the_digits_asked_for(run):
    result = run_halation("demo", "--out", run)
    assert result.returncode == 0, result.stderr
    assert Path(re.search(r"grid is at (.*)", result.stdout)[1]).is_file()
    assert "Compiled the tokenizer" in result.stderr and "needs a C++ compiler" not in result.stderr
    assert metric(run, "mfu/avg_flops_per_step")
    scores = subprocess.run([sys.executable, ACCURACY, run, "--num", "20"], capture_output=True, text=True, check=True)
    assert float(re.search(r"generated: (\S+)", scores.stdout)[1]) >= 0.9


@pytest.mark.slow
def test_without_a_compiler_the_demo_says_so_and_trains(run):
    with start_halation("demo", "--out", run, env={"CXX": "no-such-compiler"}) as process:
        before_training = "".join(takewhile(lambda line: "train/loss" not in line, process.stderr))
        process.kill()
    assert "needs a C++ compiler" in before_training and "Compiled the tokenizer" not in before_training
    assert metric(run, "train/loss")
