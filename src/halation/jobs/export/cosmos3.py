"""An OmniMoT's configs as diffusers' Cosmos3 pipeline reads them, and what of it diffusers cannot load."""

from pathlib import Path
from typing import Any

from halation.jobs.export.record import write_json
from halation.models.mot import MoTModel
from halation.models.mot.published import OWN_KEY, OwnSizes, Sizes
from halation.models.mot.sound import LogMel
from halation.models.mot.text import ByteTokenizer, PretrainedTokenizer
from halation.models.pipeline import OWN_MOT

PIPELINE_CLASS, TRANSFORMER_CLASS = "Cosmos3OmniPipeline", "Cosmos3OmniTransformer"
SOUND_CLASS = "Cosmos3AVAEAudioTokenizer"


def transformer_gap(model: MoTModel) -> str | None:
    if any(map(model.shape.is_sparse, range(model.shape.num_hidden_layers))):
        return "diffusers cannot load the transformer, because its Cosmos3 has no experts."
    if model.shape.rope_frequencies:
        return "diffusers cannot load the transformer, because its Cosmos3 has no Llama 3 RoPE scaling."
    return None


def text_gap(model: MoTModel) -> str | None:
    if not isinstance(text := model.encoder.text, PretrainedTokenizer):
        return "diffusers cannot load the whole pipeline, because it has no bytes tokenizer."
    if not text.suits_cosmos3:
        return (
            "diffusers' pipeline cannot build prompts with the text tokenizer, which lacks a chat template, an end "
            "token or <|vision_start|>."
        )
    return None


def sound_gap(model: MoTModel) -> str | None:
    is_log_mel = isinstance(model.encoder.sound, LogMel)
    return "diffusers cannot make the sound, because it has no log-mel tokenizer." if is_log_mel else None


def transformer_config(model: MoTModel, base: dict[str, Any]) -> dict[str, Any]:
    """`base` is the config of the pretrained transformer, or empty. The run may have added heads to it."""
    shape, sound = model.shape, model.encoder.sound
    config = dict(base) or {
        "_class_name": OWN_MOT if transformer_gap(model) else TRANSFORMER_CLASS,
        **{key: getattr(shape, key) for key in Sizes.model_fields},
        "latent_channel": shape.latent_channel_size,
        "patch_latent_dim": shape.patch_features,
        "rope_axes_dim": shape.rope_axes_dim,
        "unified_3d_mrope_temporal_modality_margin": shape.time_margin,
    }
    own = dict(config.get(OWN_KEY, {}))
    own |= {key: getattr(shape, key) for key in OwnSizes.model_fields} if transformer_gap(model) else {}
    own |= {"bytes_tokenizer": True} if isinstance(model.encoder.text, ByteTokenizer) else {}
    own |= {"log_mel": True} if sound_gap(model) else {}
    if shape.action_gen:
        config |= {"action_gen": True, "action_dim": shape.action_dim}
    if sound:
        config |= {"sound_gen": True, "sound_dim": sound.features, "sound_latent_fps": sound.format.rate / sound.hop}
    return config | ({OWN_KEY: own} if own else {})


def scratch_components(model: MoTModel, folder: Path) -> dict[str, Any]:
    """Write those that a pretrained pipeline would have brought, and give the index."""
    scheduler = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
    write_json(
        folder / "scheduler" / "scheduler_config.json",
        {"_class_name": "UniPCMultistepScheduler", **scheduler, "flow_shift": model.config.shift_at(model.facts.size)},
    )
    index = {
        "_class_name": PIPELINE_CLASS,
        "enable_safety_checker": False,
        "scheduler": ["diffusers", "UniPCMultistepScheduler"],
        **{name: [None, None] for name in ("safety_checker", "sound_tokenizer", "text_tokenizer")},
    }
    if isinstance(text := model.encoder.text, PretrainedTokenizer):
        index["text_tokenizer"] = ["transformers", text.save(folder / "text_tokenizer")]
    return index
