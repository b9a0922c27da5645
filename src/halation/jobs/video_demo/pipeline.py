"""A tiny Wan pipeline with random weights, in diffusers' layout, which a run takes as it takes a published one."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from halation import files

_TEXT_WIDTH = 32
_TEXT_GAIN = 10.0  # Wan also attends to some 500 rows of padding, among which a few faint words would be lost.


def write_pipeline(folder: Path, tokenizer: Path, words: Iterable[str], shift: float, **sizes: int) -> None:
    """The text encoder stays random. It need only tell the words apart."""
    from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
    from transformers import T5Tokenizer, UMT5Config, UMT5EncoderModel, logging

    logging.disable_progress_bar()
    pieces = ["<pad>", "</s>", "<unk>", "▁", *(f"▁{word}" for word in sorted(set(words)))]
    vae: Any = AutoencoderKLWan.from_pretrained(tokenizer)
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        text = UMT5Config(vocab_size=len(pieces), d_model=_TEXT_WIDTH, d_kv=8, d_ff=8, num_layers=1, num_heads=1)
        encoder: Any = UMT5EncoderModel(text)
        for layer in (
            encoder.encoder.block[0].layer[0].SelfAttention.o,
            encoder.encoder.block[0].layer[1].DenseReluDense.wo,
        ):
            layer.weight.zero_()  # A word then means the same in every sentence.
        encoder.encoder.final_layer_norm.weight.fill_(_TEXT_GAIN)
        channels = dict.fromkeys(("in_channels", "out_channels"), vae.config.z_dim)
        transformer: Any = WanTransformer3DModel(**channels, **sizes, text_dim=_TEXT_WIDTH, freq_dim=64)
        transformer.proj_out.weight.zero_()
    pipeline: Any = WanPipeline(
        tokenizer=T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0),
        text_encoder=encoder,
        vae=vae,
        scheduler=UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=shift),
        transformer=transformer,
    )
    with files.atomic(folder) as scratch:
        pipeline.save_pretrained(scratch)
