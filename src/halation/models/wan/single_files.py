"""Wan's transformers and encoders in files of their own, which have no config but the shapes of their tensors."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from halation.errors import HalationError
from halation.models.wan.names import to_diffusers, to_wan
from halation.models.wan.published import HEAD_WIDTH, TRANSFORMER
from halation.pretrained.pipeline import KEY, OWN_KEY
from halation.pretrained.single_file import SingleFile, is_weight_file
from halation.pretrained.stored import weight_files

TEXT_KEY, IMAGE_KEY = "model.text_encoder", "model.image_encoder"
VOCABULARY = "spiece_model"  # ComfyUI's tensor of bytes
TABLE, TIED_TABLE = "shared.weight", "encoder.embed_tokens.weight"  # UMT5 has two names for its embeddings.
# Early releases of diffusers saved a norm that is never run, and some files for ComfyUI name their model in a tensor.
IDLE = r"norm_added_q|^model_type\b"

_CONTENTS = {  # By the key that takes it: what a file holds, and a part of a name that tells so.
    "model.lora.init": ("an adapter", r"lora[_.](A|B|up|down)\b|\.lo(kr|ha)_|\.hada_"),
    KEY: ("a transformer", r"^(patch_embedding\.|blocks\.\d+\.(self_attn|attn1)\.)"),
    TEXT_KEY: ("a text encoder", r"^encoder\.block\.|^token_embedding\."),
    IMAGE_KEY: ("an image encoder", r"^vision_model\."),
    "tokenizer.path": ("a VAE", r"^decoder\.conv"),
}
_EXPERT_FOLDERS = ("high_noise_model", "low_noise_model")  # in Wan's own repositories
_WAN_T5 = {
    r"token_embedding\.": "shared.",
    r"norm\.": "encoder.final_layer_norm.",
    r"blocks\.(\d+)\.attn\.": r"encoder.block.\1.layer.0.SelfAttention.",
    r"blocks\.(\d+)\.pos_embedding\.embedding\.": r"encoder.block.\1.layer.0.SelfAttention.relative_attention_bias.",
    r"blocks\.(\d+)\.norm1\.": r"encoder.block.\1.layer.0.layer_norm.",
    r"blocks\.(\d+)\.norm2\.": r"encoder.block.\1.layer.1.layer_norm.",
    r"blocks\.(\d+)\.ffn\.gate\.0\.": r"encoder.block.\1.layer.1.DenseReluDense.wi_0.",
    r"blocks\.(\d+)\.ffn\.fc1\.": r"encoder.block.\1.layer.1.DenseReluDense.wi_1.",
    r"blocks\.(\d+)\.ffn\.fc2\.": r"encoder.block.\1.layer.1.DenseReluDense.wo.",
}
_OTHER_HALF = r"^(decoder|lm_head|text_model|text_projection|logit_scale)\b"  # of a whole UMT5 or CLIP
_POSITION_IDS = "vision_model.embeddings.position_ids"  # They only count from 0.


def transformer_paths(source: str | list[str]) -> list[Path]:
    """Return each transformer's file, or its folder of shards. A pipeline in diffusers' layout has none."""
    if isinstance(source, list):
        return [Path(each).expanduser() for each in source]
    path = Path(source).expanduser()
    if (path / "model_index.json").exists():
        return []
    if is_weight_file(source) or weight_files(path):
        return [path]
    return experts if all(map(Path.is_dir, experts := [path / name for name in _EXPERT_FOLDERS])) else []


def open_file(path: Path, key: str) -> SingleFile:
    """Refuse a file that belongs under another key."""
    file = SingleFile(path, key)
    right = next((each for each, (_, telltale) in _CONTENTS.items() if any(re.search(telltale, x) for x in file)), None)
    if right != key:
        remedy = f"it holds {_CONTENTS[right][0]}, which goes under {right}" if right else "check the path"
        raise HalationError(f"{key}: {path} is not {_CONTENTS[key][0]} for Wan in Wan's or ComfyUI's form; {remedy}")
    return file


def open_transformer(path: Path) -> tuple[SingleFile, dict[str, Any]]:
    """Return the weights under diffusers' names, and the config."""
    file = open_file(path, KEY).without(IDLE)
    spell = to_wan if any(to_diffusers(name) != name for name in file) else str
    file.rename(to_diffusers, spell)
    embedder, clip = "condition_embedder.", "condition_embedder.image_embedder."
    with _reading_sizes(file, KEY, spell):
        width, channels, *patch = file.shape("patch_embedding.weight")
        has_clip, has_ends = any(name.startswith(clip) for name in file), f"{clip}pos_embed" in file
        sizes = {
            "patch_size": patch,
            "num_attention_heads": width // HEAD_WIDTH,
            "in_channels": channels,
            "out_channels": file.shape("proj_out.weight")[0] // math.prod(patch),
            "text_dim": file.shape(f"{embedder}text_embedder.linear_1.weight")[1],
            "freq_dim": file.shape(f"{embedder}time_embedder.linear_1.weight")[1],
            "ffn_dim": file.shape("blocks.0.ffn.net.0.proj.weight")[0],
            "num_layers": _count(file, r"blocks\.(\d+)\."),
            "image_dim": file.shape(f"{clip}norm1.weight")[0] if has_clip else None,
            "added_kv_proj_dim": width if has_clip else None,
            "pos_embed_seq_len": file.shape(f"{clip}pos_embed")[1] if has_ends else None,
        }
    if width % HEAD_WIDTH:
        raise HalationError(
            f"{KEY}: {path} is {width} wide, which Wan's heads of {HEAD_WIDTH} do not divide; give a pipeline in "
            "diffusers' layout, whose config states the heads"
        )
    # LongLive's weights are causal, but its files record no block, window or sink.
    return file, TRANSFORMER | sizes | ({OWN_KEY: {"causal": {}}} if file.is_longlive else {})


def open_text_encoder(path: Path) -> tuple[SingleFile, dict[str, Any]]:
    """Return the weights under transformers' names, and the keys of a config that their shapes give."""
    file = open_file(path, TEXT_KEY).without(_OTHER_HALF)
    copy = TABLE if TIED_TABLE in file else None
    file.rename(lambda name: None if name in (copy, VOCABULARY) else _umt5_name(name))
    block = "encoder.block.0.layer"
    with _reading_sizes(file, TEXT_KEY):
        tokens, width = file.shape(TABLE)
        buckets, heads = file.shape(f"{block}.0.SelfAttention.relative_attention_bias.weight")
        sizes = {"vocab_size": tokens, "d_model": width, "num_heads": heads, "relative_attention_num_buckets": buckets}
        sizes["d_kv"] = file.shape(f"{block}.0.SelfAttention.q.weight")[0] // heads
        sizes["d_ff"] = file.shape(f"{block}.1.DenseReluDense.wi_0.weight")[0]
        sizes["num_layers"] = _count(file, r"encoder\.block\.(\d+)\.")
    if sizes["num_layers"] > 1 and sum("relative_attention_bias" in name for name in file) == 1:
        raise HalationError(f"{TEXT_KEY}: {path} is a T5, as Flux uses, and Wan needs a UMT5; use a umt5_xxl file")
    return file, sizes


def open_image_encoder(path: Path) -> tuple[SingleFile, dict[str, Any]]:
    """Return the weights, and the keys of a config that their shapes give."""
    file = open_file(path, IMAGE_KEY).without(_OTHER_HALF)
    file.rename(lambda name: None if name == _POSITION_IDS else name)
    with _reading_sizes(file, IMAGE_KEY):
        width, _, patch, _ = file.shape("vision_model.embeddings.patch_embedding.weight")
        sizes = {
            "hidden_size": width,
            "patch_size": patch,
            "image_size": patch * math.isqrt(file.shape("vision_model.embeddings.position_embedding.weight")[0]),
            "intermediate_size": file.shape("vision_model.encoder.layers.0.mlp.fc1.weight")[0],
            "num_hidden_layers": _count(file, r"vision_model\.encoder\.layers\.(\d+)\."),
            "projection_dim": file.shape("visual_projection.weight")[0],
        }
    return file, sizes


def _umt5_name(name: str) -> str:
    for wan, theirs in _WAN_T5.items():
        if re.match(wan, name):
            return re.sub(wan, theirs, name, count=1)
    return TABLE if name == TIED_TABLE else name


def _count(file: SingleFile, layer: str) -> int:
    return len({found[1] for name in file if (found := re.match(layer, name))})


@contextmanager
def _reading_sizes(file: SingleFile, key: str, spell: Callable[[str], str] = str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise HalationError(
            f"{key}: {file.path} does not fit the model: {spell(error.args[0])} is missing. If it is one of several "
            "shards, name their folder"
        ) from error
    except (ValueError, IndexError, ZeroDivisionError) as error:
        raise HalationError(
            f"{key}: the tensors of {file.path} do not have the shapes of Wan's; check the path"
        ) from error
