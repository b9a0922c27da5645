import re
import subprocess
import sys
from pathlib import Path

import pytest
from builders import metric, run_halation

ACCURACY = Path(__file__).parents[2] / "benchmarks/sample_accuracy.py"


@pytest.mark.slow
@pytest.mark.parametrize("compiler", [True, False])
def test_the_demo_draws_the_digits_asked_for(run, compiler):
    result = run_halation("demo", "--out", run, env={} if compiler else {"CXX": "no-such-compiler"})
    assert result.returncode == 0, result.stderr
    assert Path(re.search(r"grid is at (.*)", result.stdout)[1]).is_file()
    assert ("Compiled the tokenizer" in result.stderr) == compiler != ("needs a C++ compiler" in result.stderr)
    assert metric(run, "mfu/avg_flops_per_step")
    scores = subprocess.run([sys.executable, ACCURACY, run, "--num", "20"], capture_output=True, text=True, check=True)
    assert float(re.search(r"generated: (\S+)", scores.stdout)[1]) >= 0.9
