import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from builders import contents, invoke, metric, run_halation, write_class_folders
from diffusers import AutoencoderKLWan
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import BitImageProcessor, Dinov2Config, Dinov2Model
from wan_pipelines import write_wan_pipeline

import halation
from halation import HalationError, read_clip
from halation.evaluate import Sampling, open_run, sets
from halation.evaluate.features import Dinov2
from halation.evaluate.frechet import frechet_distance

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def dinov2(tmp_path_factory):
    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, image_size=28, patch_size=14)
    Dinov2Model(config).save_pretrained(folder := tmp_path_factory.mktemp("dinov2"))
    return folder


@pytest.fixture
def copied(finished_run, run):
    return shutil.copytree(finished_run, run)


@pytest.fixture
def words(dinov2):
    return lambda run, *options: invoke("eval", run, "--features", dinov2, "--num-steps", 2, "--num", 4, *options)


@pytest.fixture
def measured(words):
    return lambda run, *options: json.loads(words(run, "--json", *options))


def test_the_command_prints_json_alone_and_adds_only_its_results(copied, dinov2):
    before = contents(copied)
    result = run_halation("eval", copied, "--json", "--features", dinov2, "--num-steps", 2)
    results, after = json.loads(result.stdout), contents(copied)
    assert json.loads(after.pop(copied / "eval.json")) == results and after == before
    assert results["samples"] == 21 and "42 readable samples, so each set has 21, not 256" in result.stderr
    assert results["frechet_dinov2"] > results["frechet_dinov2_floor"] > 0
    assert (results["step"], results["held_out_samples"], results["frames_per_clip"]) == (12, 2, 1)


@pytest.mark.parametrize(("flag", "key"), [("--ema", "val/loss_ema"), ("--no-ema", "val/loss")])
def test_the_held_out_loss_is_the_runs_own(copied, measured, flag, key):
    assert metric(copied, "val/loss")[12] != pytest.approx(metric(copied, "val/loss_ema")[12], rel=1e-5)
    assert measured(copied, flag)["held_out_loss"] == pytest.approx(metric(copied, key)[12], rel=1e-6)


def test_the_psnr_is_that_of_diffusers_vae(copied, measured, pictures, tokenizer_path):
    vae = AutoencoderKLWan.from_pretrained(tokenizer_path)
    pixels = torch.tensor(np.stack([np.array(Image.open(path)) for path in pictures.glob("*/*.png")]))
    pixels = pixels.permute(0, 3, 1, 2)[:, :, None] / 255
    with torch.no_grad():
        restored = (vae(pixels * 2 - 1).sample + 1) / 2
    expected = -10 * (restored - pixels).square().mean().log10()
    assert measured(copied, "--num", 42)["tokenizer_psnr_db"] == pytest.approx(float(expected), abs=1e-3)


def test_the_settings_move_the_distance_and_only_the_seed_moves_the_floor(copied, measured):
    plain = measured(copied)
    assert measured(copied) == plain
    for options in (["--cfg-scale", 4], ["--num-steps", 1], ["--no-ema"], ["--seed", 1]):
        other = measured(copied, *options)
        assert other["frechet_dinov2"] != plain["frechet_dinov2"]
        assert (other["frechet_dinov2_floor"] != plain["frechet_dinov2_floor"]) == ("--seed" in options)


def test_the_floor_is_between_disjoint_halves_of_the_files(copied, measured, dinov2):
    names = [real.sample.name for real in sets.draw_real(open_run(copied).dataset, 42, seed=0)]
    features = Dinov2(str(dinov2), CPU)(read_clip(name)[0] for name in names)
    assert len(set(names)) == 42
    expected = frechet_distance(features[:21], features[21:])
    assert measured(copied, "--num", 21)["frechet_dinov2_floor"] == pytest.approx(expected, rel=1e-4)


def test_generated_samples_follow_the_real_ones_classes(copied):
    subject = open_run(copied)
    reals = sets.draw_real(subject.dataset, 6, seed=0)
    assert [subject.dataset.class_names[real.label] for real in reals] == [
        Path(real.sample.name).parent.name for real in reals
    ]
    relabelled = [reals[0]._replace(label=(reals[0].label + 1) % 3), *reals[1:]]
    one, other = (
        list(sets.spread_frames(sets.generated_clips(subject.load_model(), like, Sampling(4, 2, 0))))
        for like in (reals, relabelled)
    )
    assert list(map(np.array_equal, one, other)) == [False] + [True] * 5


def test_a_video_run_is_measured_on_frames_of_clips_like_the_real_ones(train_mot, words, tmp_path):
    run = train_mot(f"data.cache={tmp_path / 'cache'}", "model.sound.enabled=true", "trainer.grad_accum_iter=2")
    shutil.rmtree(tmp_path / "cache")
    text = words(run)
    assert "Fréchet distance on DINOv2 features" in text and "FID" not in text and "4 frames spread" in text
    results = json.loads((run / "eval.json").read_text())
    assert results["held_out_loss"] == pytest.approx(metric(run, "val/loss_ema")[4], rel=1e-5)
    assert results["samples"] == 3 and not (tmp_path / "cache").exists()

    subject = open_run(run)
    reals = sets.draw_real(subject.dataset, 6, seed=0)
    made = list(sets.spread_frames(sets.generated_clips(subject.load_model(), reals, Sampling(1, 1, 0))))
    assert [frame.shape for frame in made] == [
        frame.shape for frame in sets.spread_frames(sets.real_clips(reals))
    ] and len(made) == 21
    (wide,) = (real for real in reals if real.sample.name.endswith("wide.mp4"))
    assert np.array_equal(list(sets.spread_frames(sets.real_clips([wide]))), wide.sample.read(wide.view)[[0, 3, 5, 8]])
    recaptioned = wide._replace(view=wide.view._replace(caption="Something else"))
    one, other = (
        list(sets.spread_frames(sets.generated_clips(subject.load_model(), [real], Sampling(1, 1, 0))))
        for real in (wide, recaptioned)
    )
    assert not np.array_equal(one, other)


def test_windows_of_one_file_are_held_out_together_as_in_training(train_mot, clips, measured, tmp_path):
    data = shutil.copytree(clips, tmp_path / "data")
    windows = [{"start_frame": start, "end_frame": start + 4, "caption": "A part"} for start in (0, 5)]
    rows = ({"vision_path": f"{name}.mp4", "t2w_windows": windows} for name in ("long", "loud", "square"))
    (manifest := data / "cosmos.jsonl").write_text("\n".join(map(json.dumps, rows)))
    results = measured(run := train_mot(f"data.path={manifest}"))
    assert results["held_out_samples"] == 2
    assert results["held_out_loss"] == pytest.approx(metric(run, "val/loss_ema")[4], rel=1e-5)


def test_a_wan_adapter_whose_base_has_moved(clips, run, measured, tmp_path):
    config = {
        "job": {"path_local": str(run)},
        "data": {"path": str(clips), "size": "32x32", "frames": 5, "global_batch_size": 2, "held_out": 2},
        "model": {"pretrained": str(write_wan_pipeline(tmp_path / "wan")), "lora": {"rank": 2}},
        "tokenizer": {"dtype": "float32"},
        "optimizer": {"lr": 0.01},
        "trainer": {"max_iter": 3, "precision": "float32"},
    }
    before = contents(halation.train(config))
    results = measured(run, "--base", (tmp_path / "wan").rename(tmp_path / "moved"))
    assert results["held_out_loss"] == pytest.approx(metric(run, "val/loss_ema")[3], rel=1e-5)
    assert results["frechet_dinov2"] > 0 and contents(run).keys() - before.keys() == {run / "eval.json"}


def test_three_samples_give_a_psnr_and_say_why_there_is_no_more(train, words, tmp_path):
    run = train(f"data.path={write_class_folders(tmp_path / 'few', each=1)}", "trainer.max_iter=1")
    text = words(run)
    assert "held out no sample" in text and "needs 4 real samples" in text and "dB (samples: 3)" in text
    results = json.loads((run / "eval.json").read_text())
    assert results["held_out_loss"] is results["frechet_dinov2"] is results["frechet_dinov2_floor"] is None


def test_the_loss_and_the_psnr_need_no_feature_model(copied, measured, tmp_path):
    options = ("eval", copied, "--num", 4, "--features", tmp_path / "absent")
    with pytest.raises(HalationError, match=r"is not a folder.*\n.*add --no-frechet"):
        invoke(*options)
    assert "features: not measured" in invoke(*options, "--no-frechet")
    results, whole = json.loads((copied / "eval.json").read_text()), measured(copied)
    unmeasured = dict.fromkeys(("features", "frechet_dinov2", "frechet_dinov2_floor"))
    assert results == whole | unmeasured | {"samples": 0, "num_steps": 50}


def test_data_may_move_or_go_bad_but_not_change(train, measured, tmp_path, caplog):
    data = write_class_folders(tmp_path / "data", each=3)
    before = measured(run := train(f"data.path={data}", "trainer.max_iter=1", "data.held_out=2"))
    moved = data.rename(tmp_path / "moved")
    with pytest.raises(HalationError, match="name it with --data"):
        measured(run)
    assert measured(run, "--data", moved) == before

    (moved / "ant/0.png").write_bytes(b"no picture")
    assert measured(run, "--data", moved, "--num", 9)["tokenizer_psnr_samples"] == 8 and "ant/0.png" in caplog.text
    shutil.copy(moved / "bee/0.png", moved / "ant/0.png")
    with pytest.raises(HalationError, match="does not hold the samples that the run was trained on"):
        measured(run, "--data", moved)


def test_data_inside_a_run_moves_with_it(train, run, measured, tmp_path):
    train(f"data.path={write_class_folders(run / 'data', each=2)}", "trainer.max_iter=1")
    assert measured(run) == measured(run.rename(tmp_path / "elsewhere"))


def test_a_run_of_the_first_release(measured, tmp_path):
    stored = shutil.copytree(Path(__file__).parents[1] / "stored/format1", tmp_path / "stored")
    results = measured(stored / "run", "--data", stored / "data", "--tokenizer", stored / "tokenizer")
    assert results["held_out_loss"] == pytest.approx(metric(stored / "run", "val/loss_ema")[2], rel=1e-5)


def test_results_that_cannot_be_kept_are_still_given(copied, measured, caplog):
    (copied / "eval.json/taken").mkdir(parents=True)
    assert measured(copied)["samples"] == 4 and "not kept" in caplog.text


def test_features_are_those_of_transformers_own_preprocessing(dinov2):
    pictures = list(np.random.default_rng(0).integers(0, 256, (20, 56, 84, 3), np.uint8))
    imagenet = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    processor = BitImageProcessor(size={"shortest_edge": 28}, crop_size=28, **imagenet)
    with torch.no_grad():
        expected = Dinov2Model.from_pretrained(dinov2)(**processor(pictures, return_tensors="pt")).last_hidden_state
    np.testing.assert_allclose(Dinov2(str(dinov2), CPU)(pictures), expected[:, 0], atol=1e-5)


def test_unfit_feature_models_are_refused(dinov2, tmp_path):
    folder = shutil.copytree(dinov2, tmp_path / "dinov2")
    weights = load_file(file := folder / "model.safetensors")
    save_file({name: value.clone() for name, value in weights.items() if name != "layernorm.bias"}, file)
    with pytest.raises(HalationError, match=r"has no weight layernorm\.bias"):
        Dinov2(str(folder), CPU)
    torch.save(load_file(dinov2 / file.name), folder / "pytorch_model.bin")
    file.unlink()
    with pytest.raises(HalationError, match="safetensors"):
        Dinov2(str(folder), CPU)
    (folder / "config.json").write_text('{"model_type": "vit"}')
    with pytest.raises(HalationError, match="is of type vit"):
        Dinov2(str(folder), CPU)
    with pytest.raises(HalationError, match=r"--features: .* is not a folder"):
        Dinov2(str(tmp_path / "absent"), CPU)


@pytest.mark.slow
def test_the_published_dinov2_puts_a_barely_trained_model_far_above_the_floor(config_path, run):
    halation.train(config_path, [f"job.path_local={run}", "trainer.max_iter=1"])
    results = json.loads(invoke("eval", run, "--json", "--num", 12, "--num-steps", 2))
    assert results["features"] == "facebook/dinov2-small"
    assert results["frechet_dinov2"] > 2 * results["frechet_dinov2_floor"] > 0
