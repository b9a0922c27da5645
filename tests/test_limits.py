"""Absurd numbers are refused by name, before anything is opened."""

import json
import math
import re
import resource
import subprocess
import sys
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numeric_keys import numeric_keys, numeric_options
from typer.testing import CliRunner

import halation
from halation import HalationError
from halation.cli import app
from halation.training.checkpoints import _OWN_CHECKSUM, _digest

KEYS, OPTIONS = numeric_keys(), numeric_options()
WITH_PEAK = (
    "import atexit, halation.cli as c; atexit.register(lambda: print(open('/proc/self/status').read())); c.main()"
)


def nested(path, value):
    for part in reversed(path):
        value = [value] * (1 + ("betas" in path)) if isinstance(part, int) else {part.replace("*", "policy"): value}
    return value


def past(limit, is_integer, excess):
    if is_integer:
        return int(limit) + math.ceil(min(excess, 1e300))
    return max(limit + excess, math.nextafter(limit, math.inf))


@settings(max_examples=4)
@given(st.floats(min_value=1e-9))
def test_every_number_has_a_limit_past_which_it_is_refused_by_name(tmp_path_factory, excess):
    """No file that is named here exists, so a refusal that came after any work would name a file."""
    absent = str(tmp_path_factory.getbasetemp() / "absent")
    assert len(KEYS) > 100 and len(OPTIONS) > 30
    for key in KEYS:
        assert key.limit < math.inf, key
        config = {"job": {"path_local": absent}, "data": {"path": absent}, "tokenizer": {"path": absent}}
        ((section, keys),) = nested(key.path, past(key.limit, key.is_integer, excess)).items()
        keys |= {"kind": key.kind} if key.kind else {}
        config |= {"trainer": {"max_iter": 1}}
        with pytest.raises(HalationError, match=rf"(?m)^{key.name.replace('*', 'policy')}: .*(less than|finite)"):
            halation.train(config | {section: config.get(section, {}) | keys})
    for command, option in OPTIONS:
        for value in (past(option.max, option.type_descriptor.annotation is int, excess), "nan"):
            result = CliRunner().invoke(app, [command, option.opts[0], str(value)])
            assert result.exit_code == 2 and f"Invalid value for '{option.opts[0]}'" in result.output


@pytest.mark.parametrize(
    ("command", "words", "named"),
    [
        ("train", ["data.global_batch_size=1000000000"], "data.global_batch_size: .* less than or equal to 262144"),
        ("train", ["data.size=64000x64000"], "data.size: .* 8,192, not as in 64000x64000"),
        ("sample", ["--fps", "1e12"], "--fps"),
        ("sample", ["--num", "1000000000"], "--num'"),
        ("sample", ["--num-steps", "10000000000"], "--num-steps"),
        ("sample", ["--frames", "4000001"], r"--frames\) must be from 1 to 10,001"),
    ],
)
def test_a_process_refuses_it_in_little_memory(config_path, train_mot, run, tmp_path, command, words, named):
    if command == "train":
        arguments = [config_path, f"job.path_local={run}"]
    else:
        arguments = [train_mot("trainer.max_iter=0"), "--prompt", "A cat", "--out", tmp_path / "out"]
    cap = partial(resource.setrlimit, resource.RLIMIT_AS, (5 * 10**9,) * 2)
    line = [sys.executable, "-c", WITH_PEAK, command, *map(str, arguments), *words]
    result = subprocess.run(line, capture_output=True, text=True, preexec_fn=cap, timeout=300)
    assert result.returncode == 2 and re.search(named, result.stderr)
    assert 0 < int(re.search(r"VmHWM:\s*(\d+) kB", result.stdout)[1]) < 10**6


def test_a_run_that_was_stored_with_a_larger_value_still_opens(train, run):
    expected = halation.load(train("trainer.max_iter=1")).generate(num=1, num_steps=1)
    path = next(run.glob("checkpoints/*/checkpoint.json"))
    (manifest := json.loads(path.read_text())).pop(_OWN_CHECKSUM)
    manifest["record"]["config"]["trainer"]["validation_iter"] = 2**63 - 1
    manifest["record"]["config"]["model"]["activation_checkpointing"] = {
        "mode": "auto",
        "memory_budget_gib": 2**20 - 0.5,
    }
    path.write_text(json.dumps(manifest | {_OWN_CHECKSUM: _digest(manifest)}))
    assert (halation.load(run).generate(num=1, num_steps=1) == expected).all()
