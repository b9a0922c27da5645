"""A stored run of each family goes on as it did in release 4735337, which wrote `stored/families`."""

from unittest.mock import patch

import pytest
import yaml
from builders import invoke
from released_runs import REQUESTS, ROOT, STORED, differences, lay_out_inputs, observe, read_expected

import halation
from halation.models.wan.work import count_work

TOLERANCE = 1e-5


def work_as_released(sizes, training, lengths, samples):
    """That release ran all 512 rows of Wan's text, and embedded the 5B's timestep for each token, not each frame."""
    timesteps = lengths.tokens if lengths.timesteps > 1 else 1
    return count_work(sizes, training, lengths._replace(text=512, timesteps=timesteps), samples)


@pytest.fixture(scope="module", params=REQUESTS)
def found(request, tmp_path_factory):
    stored, work = STORED / "families" / request.param, lay_out_inputs(tmp_path_factory.mktemp("stored"))
    with patch("halation.models.wan.model.count_work", work_as_released):
        return differences(observe(request.param, stored, work), read_expected(stored))


@pytest.mark.parametrize("part", ["metrics", "samples", "exports"])
def test_a_stored_run_gives_what_its_release_gave(found, part):
    compared = {key: difference for key, difference in found.items() if key.startswith(f"{part}/")}
    assert compared
    assert {key: difference for key, difference in compared.items() if not difference <= TOLERANCE} == {}


def test_a_stored_robots_run_acts_as_its_export_does(tmp_path):
    work, run = lay_out_inputs(tmp_path), STORED / "families/mot_robot/run"
    vae = yaml.safe_load((run / "config.yaml").read_text())["tokenizer"]["path"].replace(ROOT, str(work))
    invoke("export", run, "--out", work / "export", "--tokenizer", vae)
    seen = {"top": halation.read_clip(work / "robot/top.mp4")[0], "task": "Push"}
    ours, theirs = (
        x.policy().select_action(seen) for x in (halation.load(run, tokenizer=vae), halation.load(work / "export"))
    )
    assert ours.shape == (3,) and (ours == theirs).all()
