import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from builders import invoke, metric, run_halation
from moving_digits import Judge

from halation import read_clip
from halation.data.shots import parse_shots
from halation.jobs.video_demo import job as video_demo
from halation.jobs.video_demo.digits import DIRECTIONS, FPS, UNSEEN, caption, write_clips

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
def test_without_a_compiler_the_demo_says_so_and_runs_to_its_end(run):
    """The eager tokenizer gives the same latents, so a short run shows all that differs from the one above."""
    shortened = (
        "import halation.cli, halation.jobs.demo as d; d._TOKENIZER_STEPS, d._STEPS = 4, 12; halation.cli.main()"
    )
    command, env = [sys.executable, "-c", shortened, "demo", "--out", run], os.environ | {"CXX": "no-such-compiler"}
    result = subprocess.run(command, capture_output=True, text=True, env=env)
    assert result.returncode == 0, result.stderr
    assert Path(re.search(r"grid is at (.*)", result.stdout)[1]).is_file()
    assert "needs a C++ compiler" in result.stderr and "Compiled the tokenizer" not in result.stderr


def test_the_video_demos_clips_show_what_their_captions_say_and_its_parts_fit_together(run, monkeypatch):
    """`benchmarks/moving_digits.py` judges the whole demo, which takes minutes."""
    write_clips(run / "clips", 40)
    judge, pairs = Judge(), {caption(digit, way): (digit, way) for digit in range(10) for way in DIRECTIONS}
    right = 0
    for path in run.glob("clips/*.mp4"):
        shots, clip = parse_shots("", path.with_suffix(".txt").read_text()), read_clip(path)
        read = judge(clip[:9])
        assert read[1] == pairs[shots[0].prompt][1]
        right += read == pairs[shots[0].prompt]
        assert judge(clip[max(round(shots[-1].start * FPS) - 1, 0) :])[1] == pairs[shots[-1].prompt][1]
        assert not {pairs[shot.prompt] for shot in shots} & set(UNSEEN)
    assert right >= 38  # The classifier misreads about one real digit in a hundred.
    for name, value in {"_TOKENIZER_STEPS": 4, "_STEPS": 3, "_SHOWN_STEPS": 1, "_SHOWN_FRAMES": 9}.items():
        monkeypatch.setattr(video_demo, name, value)
    assert str(run / "samples/stream.mp4") in invoke("demo", "--video", "--out", run)
    assert read_clip(run / "samples/stream.mp4").shape == (9, 102, 1020, 3)
