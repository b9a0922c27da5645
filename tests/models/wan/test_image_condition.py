"""The mask, the condition latents and CLIP's features against diffusers' pipeline, in sampling and in training."""

import json
import shutil
import weakref
from functools import cache

import numpy as np
import pytest
import torch
from builders import assert_close_losses, assert_same_run, contents, invoke, metric
from diffusers import WanImageToVideoPipeline
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import CLIPVisionModel

import halation
from halation import HalationError
from halation.callbacks import Callback
from halation.data.batch import DataFacts, stand_in_batch
from halation.data.pixels import to_frames, to_pixels
from halation.evaluate import Sampling, open_run, sets
from halation.geometry import Size
from halation.models.wan import WanConfig, WanModel
from halation.models.wan.image_condition import ImageCondition

FIRST, ENDS, A14B = "wan21-i2v-480p", "wan21-flf2v-720p", "wan22-i2v-a14b"
PICTURES = np.random.default_rng(0).integers(0, 256, (2, 32, 48, 3), np.uint8)


@cache
def pipeline_in(folder):
    return WanImageToVideoPipeline.from_pretrained(folder, text_encoder=None, tokenizer=None)


@torch.no_grad()
def diffusers_conditions(folder, pictures, frames):
    pipeline, images = pipeline_in(folder), [Image.fromarray(each) for each in pictures]
    first, *last = map(pipeline.video_processor.preprocess, images)
    shape = (pipeline.vae.config.z_dim, *pictures.shape[1:3], frames)
    channels = pipeline.prepare_latents(first, 1, *shape, torch.float32, last_image=last[0] if last else None)[1]
    return channels[0], pipeline.image_encoder and pipeline.encode_image(images)


def our_conditions(folder, pictures, frames):
    config, tokenizer = WanConfig(pretrained=str(folder)), halation.load_tokenizer(folder)
    model = config.build(DataFacts(Size(48, 32), frames, 16.0), tokenizer, torch.float32)
    batch = stand_in_batch([0], model.device, 16) | {"end_frames": [to_pixels(torch.from_numpy(pictures))]}
    latents = tokenizer.empty_latents(1, Size(48, 32), frames)
    channels, features = ImageCondition(model, config.open_pipeline())(batch, latents)
    return channels[0], None if features is None else features[0]


def assert_alike(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-5)


@pytest.mark.parametrize(("variant", "count", "frames"), [(FIRST, 1, 9), (ENDS, 2, 5), (A14B, 1, 5), (A14B, 2, 9)])
def test_given_frames_become_what_diffusers_makes_of_them(wan_variant, variant, count, frames):
    case = wan_variant(variant), PICTURES[:count], frames
    assert_alike(our_conditions(*case), diffusers_conditions(*case))


def test_the_pipelines_own_image_processor_is_obeyed(wan_variant, tmp_path):
    folder = shutil.copytree(wan_variant(FIRST), tmp_path / "cropping")
    path = folder / "image_processor/preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"size": {"shortest_edge": 224}, "do_center_crop": True}))
    ours = our_conditions(folder, PICTURES[:1], 5)
    assert_alike(ours, diffusers_conditions(folder, PICTURES[:1], 5))
    assert not ours[1].allclose(diffusers_conditions(wan_variant(FIRST), PICTURES[:1], 5)[1], atol=0.01)


def test_wrong_frames_and_a_wrong_encoder_are_refused(wan_variant, tmp_path):
    with pytest.raises(HalationError, match="takes both a first and a last frame"):
        our_conditions(wan_variant(ENDS), PICTURES[:1], 5)
    folder = shutil.copytree(wan_variant(FIRST), tmp_path / "wrong")
    weights = load_file(path := folder / "image_encoder/model.safetensors")
    save_file({name.replace("pre_layrnorm", "other"): value.clone() for name, value in weights.items()}, path)
    with pytest.raises(HalationError, match=r"pre_layrnorm\.weight is missing"):
        our_conditions(folder, PICTURES[:1], 5)


class Seen(Callback):
    """It keeps the batches, the tokenizer's FLOPs, and whether a CLIP was in memory during a step."""

    def __init__(self, towers=()):
        self.batches, self.vae_flops, self.held_clip, self._towers = [], 0, False, towers

    def on_training_step_batch_end(self, model, data_batch, output_batch, loss, iteration=0):
        self.batches.append(data_batch)
        self.vae_flops += output_batch["work"].vae_flops
        self.held_clip |= any(tower() for tower in self._towers)


@pytest.fixture
def towers(monkeypatch):
    """A weak reference to each CLIP that is built from here on."""
    built, post_init = [], CLIPVisionModel.post_init
    monkeypatch.setattr(CLIPVisionModel, "post_init", lambda self: (built.append(weakref.ref(self)), post_init(self)))
    return built


@pytest.fixture(scope="module")
def config(wan_variant, clips):
    data = {"path": str(clips), "size": "32x32", "frames": 9, "windows": 2, "global_batch_size": 3, "held_out": 1}
    return {
        "data": data,
        "tokenizer": {"dtype": "float32"},
        "model": {"kind": "wan", "pretrained": str(wan_variant(ENDS)), "lora": {"rank": 2}},
        "optimizer": {"lr": 3e-3},
        "trainer": {"max_iter": 2, "save_iter": 1, "logging_iter": 1, "validation_iter": 1, "precision": "float32"},
    }


def train(config, run, *overrides, callbacks=()):
    return halation.train(config, [f"job.path_local={run}", *overrides], callbacks)


@pytest.fixture(scope="module")
def live(config, tmp_path_factory):
    seen = Seen()
    return train(config, tmp_path_factory.mktemp("live"), callbacks=[seen]), seen


@pytest.fixture(scope="module")
def cached(config, tmp_path_factory):
    root = tmp_path_factory.mktemp("cached")
    return train(config, root / "run", f"data.cache={root / 'cache'}"), root / "cache"


def assert_conditions_fit_the_clips(seen, folder):
    for batch in seen.batches:
        extras = batch["extras"]
        for clip, *ours in zip(batch["pixels"], extras["condition_latents"], extras["image_features"], strict=True):
            channels, features = diffusers_conditions(folder, to_frames(clip)[[0, -1]], clip.shape[1])
            assert_alike(ours, [channels[4:], features])


def damage(folder):
    for path in folder.glob("*.safetensors"):
        path.write_bytes(path.read_bytes()[:-4] + b"\1\2\3\4")


def test_each_window_is_given_its_own_ends(live, wan_variant):
    assert_conditions_fit_the_clips(live[1], wan_variant(ENDS))
    assert len(list((live[0] / "image").glob("*.safetensors"))) == 5


def test_random_windows_and_crops_are_encoded_as_they_come(config, run, wan_variant, towers):
    train(config, run, "data.windows=null", "data.crop=random", callbacks=[seen := Seen(towers)])
    assert seen.held_clip and not (run / "image").exists()
    assert_conditions_fit_the_clips(seen, wan_variant(ENDS))


def test_a_cache_gives_the_same_losses_without_either_encoder(config, run, live, cached, towers):
    before, seen = contents(cached[1]), Seen()
    assert_close_losses(cached[0], live[0], 1e-5)
    train(config, run, f"data.cache={cached[1]}", "trainer.max_iter=1")
    train(config, run, f"data.cache={cached[1]}", "data.num_workers=1", callbacks=[seen])
    assert_same_run(run, cached[0])
    assert not towers and seen.vae_flops == 0 < live[1].vae_flops and contents(cached[1]) == before


def test_clip_is_never_beside_the_network_and_a_resume_is_exact(config, run, live, towers, monkeypatch):
    networks, had_room, post_init, add_adapters = [], [], CLIPVisionModel.post_init, WanModel.add_adapters

    def check_room(tower):
        had_room.append(all(weight.is_meta for each in networks for weight in each.parameters()))
        post_init(tower)

    monkeypatch.setattr(WanModel, "add_adapters", lambda self: (networks.append(self.network), add_adapters(self)))
    monkeypatch.setattr(CLIPVisionModel, "post_init", check_room)
    train(config, run, "trainer.max_iter=1", callbacks=[seen := Seen(towers)])
    assert networks and had_room == [True] and not seen.held_clip
    shutil.rmtree(run / "image")
    assert_same_run(train(config, run), live[0])


@pytest.mark.parametrize("kind", ["conditions", "image"])
def test_damaged_entries_are_passed_over_and_made_again(config, tmp_path, cached, caplog, kind):
    folder = shutil.copytree(cached[1], tmp_path / "cache")
    sound = contents(folder)
    damage(folder / kind)
    assert_close_losses(train(config, tmp_path / "run", f"data.cache={folder}"), cached[0], 1e-5)
    assert "does not match its checksum" in caplog.text
    gone = sound.keys() - contents(folder).keys()
    train(config, tmp_path / "run", f"data.cache={folder}", "trainer.max_iter=3")
    assert gone and all(path.read_bytes() == sound[path] for path in gone if path.exists())
    assert any(path.exists() for path in gone)


def test_condition_latents_can_be_decoded_and_features_cannot(config, cached, tmp_path):
    options = ("--tokenizer", config["model"]["pretrained"], "--out", tmp_path)
    invoke("decode", next(cached[1].glob("conditions/wide.*")), *options)
    assert halation.read_clip(tmp_path / "wide.mp4").shape == (9, 32, 32, 3)
    with pytest.raises(HalationError, match="holds image features"):
        invoke("decode", next(cached[1].glob("image/wide.*")), *options)


def test_pictures_are_skipped_with_the_reason(config, run, live):
    assert "still.png: it has fewer than 5 frames" in (live[0] / "skipped.txt").read_text()
    with pytest.raises(HalationError, match=r"data\.frames is 1, but an image-to-video model trains on clips"):
        train(config, run, "data.frames=1")


def test_eval_measures_the_runs_loss_and_generates_from_the_real_ends(cached, run):
    shutil.copytree(cached[0], run)
    results = json.loads(invoke("eval", run, "--no-frechet", "--no-ema", "--num", 2, "--json"))
    assert results["held_out_loss"] == pytest.approx(metric(run, "val/loss")[2], rel=1e-5)
    subject = open_run(run)
    real = next(each for each in sets.draw_real(subject.dataset, 5, 0) if "long" in each.sample.name)
    model, windows = subject.load_model(), (real._replace(view=real.view._replace(window=n)) for n in (0, 1))
    made = [
        np.stack(list(sets.spread_frames(sets.generated_clips(model, [each], Sampling(1, 1, 0))))) for each in windows
    ]
    assert made[0].shape == (4, 32, 32, 3) and not np.array_equal(*made)
