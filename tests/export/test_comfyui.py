"""Adapters for ComfyUI, any step and strength, and the exports of the variants with two experts or a CLIP image."""

import json
import shutil

import pytest
import torch
from builders import invoke, load_model
from diffusers import DiffusionPipeline
from export.comfyui import comfyui_changes
from export.exports import LORA, assert_nothing_private, run_card, tensors
from safetensors.torch import load_file, save_file
from wan_pipelines import write_wan_variant

import halation
from halation import HalationError
from halation.export import comfyui
from halation.models.lora import LoraConfig
from halation.models.wan.names import to_wan
from halation.run.saved import open_saved

COMFYUI = ("--adapter", "--format", "comfyui")
STEPS = ("trainer.max_iter=2", "trainer.save_iter=1")
HIGH, LOW = "_high_noise.safetensors", "_low_noise.safetensors"
# A run's variant, its keys, the ending of each trained transformer's file, and the layers adapted in each.
RUNS = {
    "both": ("wan22-t2v-a14b", (), {"transformer": HIGH, "transformer_2": LOW}, 20),
    "low": ("wan22-i2v-a14b", ("model.expert=low", "model.quantize=int8"), {"transformer_2": LOW}, 20),
    "clip": ("wan21-flf2v-720p", (), {"transformer": "step2.safetensors"}, 24),
}


@pytest.fixture(scope="module")
def trained(wan_variant, tuned):
    """The base and the run of one of `RUNS`."""
    return lambda name: (base := wan_variant(RUNS[name][0]), tuned(base, *LORA, *STEPS, *RUNS[name][1]))


def changes(export, base, component="transformer"):
    """What a merged export has added to each of the base's weights that differs."""
    before = tensors(base)
    found = {key[1]: value - before[key] for key, value in tensors(export).items() if key[0] == component}
    return {name: value for name, value in found.items() if value.any()}


def loaded_changes(transformer):
    layers = ((name, layer) for name, layer in transformer.named_modules() if hasattr(layer, "lora_A"))
    return {f"{name}.weight": layer.get_delta_weight(*layer.lora_A).detach() for name, layer in layers}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", RUNS)
def test_comfyui_and_diffusers_read_the_change_that_the_merged_export_has(trained, tmp_path, name):
    (base, run), (_, _, endings, layers) = trained(name), RUNS[name]
    for form, options in {"merged": (), "adapter": ("--adapter",), "comfyui": COMFYUI}.items():
        invoke("export", run, "--out", tmp_path / form, *options)
    files = sorted((tmp_path / "comfyui").iterdir())
    plain, adapted = DiffusionPipeline.from_pretrained(base), run_card(tmp_path / "adapter", base)["pipeline"]
    for (component, ending), file in zip(endings.items(), files, strict=True):
        expected = changes(tmp_path / "merged", base, component)
        assert len(expected) == layers and min(value.abs().max() for value in expected.values()) > 1e-4
        found, passed_over = comfyui_changes(file)
        assert file.name.endswith(ending) and not passed_over
        plain.load_lora_weights(file, load_into_transformer_2=component == "transformer_2")
        for each in (found, *(loaded_changes(getattr(pipeline, component)) for pipeline in (plain, adapted))):
            assert_same(each, expected)
    assert ("transformer" in endings) == bool(changes(tmp_path / "merged", base))
    merged, reopened = run_card(tmp_path / "merged")["pipeline"], load_model(tmp_path / "adapter")
    assert type(merged) is type(adapted) is type(plain)
    assert merged.scheduler.config.flow_shift == adapted.scheduler.config.flow_shift == reopened.shift
    assert reopened.shift != plain.scheduler.config.flow_shift
    assert_same(*(dict(model.network.state_dict()) for model in (reopened, load_model(run))))
    for form in ("merged", "comfyui"):
        assert_nothing_private(tmp_path / form, run.parent, base)


def test_comfyui_reads_nothing_of_the_adapter_for_diffusers(base, tuned, out):
    invoke("export", tuned(base("wan2.1"), *LORA), "--out", out, "--adapter")
    found, passed_over = comfyui_changes(out / "pytorch_lora_weights.safetensors")
    assert not found and len(passed_over) == 40


def test_every_form_takes_a_step_and_a_strength(trained, tmp_path):
    base, run = trained("both")
    first = shutil.copytree(run, tmp_path / "first", ignore=shutil.ignore_patterns("step_*2"))
    invoke("export", first, "--out", tmp_path / "plain")
    expected = {name: -0.5 * value for name, value in changes(tmp_path / "plain", base).items()}
    assert expected and not changes(tmp_path / "plain", base, "transformer_2")  # Its turn is the second step.
    for form, options in {"merged": (), "adapter": ("--adapter",), "comfyui": COMFYUI}.items():
        said = invoke("export", run, "--out", tmp_path / form, *options, "--step", 1, "--lora-strength", -0.5)
        assert "of step 1 at strength -0.5" in said
    assert_same(changes(tmp_path / "merged", base), expected)
    assert_same(comfyui_changes(tmp_path / "comfyui" / f"{run.name}_step1{HIGH}")[0], expected)
    for model in (load_model(tmp_path / "adapter"), open_saved(run, step=1).load(lora_strength=-0.5)):
        assert_same(loaded_changes(model.transformers["transformer"]), expected)
    with pytest.raises(HalationError, match="merged in, so it has no adapter to scale"):
        open_saved(tmp_path / "merged").load(lora_strength=1)


def test_a_folder_of_adapters_gains_files_and_loses_none(trained, out):
    (_, run), options = trained("clip"), ("--out", out, *COMFYUI)
    invoke("export", run, *options, "--step", 1)
    invoke("export", run, *options, "--dtype", "bfloat16")
    with pytest.raises(HalationError, match=r"step2\.safetensors exists"):
        invoke("export", run, *options)
    dtypes = [{value.dtype for value in load_file(file).values()} for file in sorted(out.iterdir())]
    assert dtypes == [{torch.float32}, {torch.bfloat16}]


@pytest.mark.parametrize(
    ("name", "keys", "options", "message"),
    [
        ("wan2.1", LORA, ("--format", "comfyui"), "add --adapter"),
        ("wan2.1", (), COMFYUI, "has no adapter"),
        ("cosmos3", LORA, COMFYUI, "is for Wan's adapters"),
        ("wan2.1", (), ("--lora-strength", 1), "no adapter to scale"),
        ("wan2.1", LORA, ("--lora-strength", -101), "between -100 and 100"),
        ("wan2.1", LORA, ("--step", 2), "has no step 2; it keeps 3"),
    ],
)
def test_a_request_that_cannot_be_met_writes_nothing(base, tuned, out, name, keys, options, message):
    with pytest.raises(HalationError, match=message):
        invoke("export", tuned(base(name), *keys), "--out", out, *options)
    assert not out.exists()


@pytest.mark.parametrize("fault", ["alpha", "layer"])
def test_a_wrong_file_for_comfyui_is_caught_and_neither_experts_is_kept(trained, out, monkeypatch, fault):
    (_, run), save = trained("both"), comfyui.save

    def save_less(found, path, metadata):
        save({key: found[key] for key in found if not (LOW in path.name and "1.ffn.2" in key)}, path, metadata)

    monkeypatch.setattr(*((LoraConfig, "scale", 1.0) if fault == "alpha" else (comfyui, "save", save_less)))
    with pytest.raises(HalationError, match="the export is wrong"):
        invoke("export", run, "--out", out, *COMFYUI)
    assert not list(out.iterdir())


def test_a_merged_export_of_an_8_bit_run_offloads_what_it_no_longer_quantises(trained, out):
    invoke("export", trained("low")[1], "--out", out)
    stored = json.loads((out / "halation.json").read_text())["config"]["model"]
    assert "quantize" not in stored and stored["offload"]["blocks"] == 1
    assert load_model(out).config.expert == "low"


def test_a_run_starts_from_our_files_and_then_needs_them_no_more(trained, settings, run, tmp_path):
    (base, source), start = trained("both"), tmp_path / "start"
    invoke("export", source, "--out", start, *COMFYUI)
    # Only their metadata now tells the experts apart.
    files = [file.rename(start / f"{n}.safetensors") for n, file in enumerate(sorted(start.iterdir()))]
    expected, keys = [comfyui_changes(file)[0] for file in files], ["model.lora.rank=3", "optimizer.lr=0"]
    with pytest.raises(HalationError, match=r"1\.safetensors is for the low_noise expert"):
        halation.train(settings(base, run), [*keys, "model.lora.init=[{1},{0}]".format(*files)])
    keys.append("model.lora.init=[{},{}]".format(*files))
    halation.train(settings(base, run), [*keys, "trainer.max_iter=1"])
    shutil.rmtree(start)
    halation.train(settings(base, run), [*keys, "trainer.max_iter=2"])
    with pytest.raises(HalationError, match=r"different run:\n.*other\.safetensors"):
        halation.train(settings(base, run), [*keys, "model.lora.init=other.safetensors"])
    invoke("export", run, "--out", tmp_path / "adapter", "--adapter")
    assert_nothing_private(tmp_path / "adapter", start)
    for model in (load_model(run), load_model(tmp_path / "adapter")):
        assert_same([loaded_changes(each) for each in model.transformers.values()], expected)


def test_an_omni_mot_refuses_an_adapter_to_start_from(base, settings, run):
    with pytest.raises(HalationError, match=r"lora\.init reads Wan's adapters alone"):
        halation.train(settings(base("cosmos3"), run), [*LORA, "model.lora.init=adapter.safetensors"])


def test_one_experts_single_file_gives_adapters_without_the_other(settings, run, tmp_path):
    base = write_wan_variant(tmp_path / "pipeline", "wan22-t2v-a14b", heads=1, head_dim=128)
    weights = {to_wan(name): value for (part, name), value in tensors(base).items() if part == "transformer_2"}
    save_file(weights, file := tmp_path / "wan_low_noise.safetensors")
    parts = [f"tokenizer.path={base}", f"model.text_encoder={base}", "model.variant=wan22-t2v-a14b", "model.expert=low"]
    halation.train(settings(file, run), [*parts, *LORA, "trainer.max_iter=1"])
    invoke("export", run, "--out", tmp_path / "comfyui", *COMFYUI)
    invoke("export", run, "--out", adapter := tmp_path / "adapter", "--adapter")
    expected, _ = comfyui_changes(tmp_path / "comfyui" / f"{run.name}_step1{LOW}")
    assert_same(loaded_changes(load_model(adapter).network), expected)
    card = (adapter / "README.md").read_text()
    assert 'from_pretrained("Wan-AI/Wan2.2-T2V-A14B-Diffusers"' in card and f"for {file.name}" in card
    assert str(tmp_path) not in card
    with pytest.raises(HalationError, match="needs the high-noise expert too"):
        invoke("export", run, "--out", tmp_path / "merged")
