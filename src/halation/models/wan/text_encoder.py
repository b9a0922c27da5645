"""UMT5, run as Wan's pipelines run it."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from halation.device_memory import release_cached
from halation.devices import dtype_name
from halation.errors import HalationError, first_line, require_extra
from halation.flops.wan import TEXT_TOKENS
from halation.models.pipeline import KEY, Pipeline
from halation.weight_files import UNFINISHED

TokenIds = tuple[int, ...]


class TextEncoder:
    """Its weights are in memory only while `encode` runs."""

    def __init__(self, pipeline: Pipeline, dtype: torch.dtype, device: torch.device) -> None:
        require_extra("transformers", "transformers")
        self._pipeline, self._dtype, self.device = pipeline, dtype, device

    def token_ids(self, name: str, text: str) -> TokenIds:
        from diffusers.pipelines.wan.pipeline_wan import prompt_clean

        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise HalationError(f"the text of {name} is not valid Unicode; give it in UTF-8") from error
        ids = self._tokenizer(prompt_clean(text), verbose=False).input_ids
        if len(ids) > TEXT_TOKENS:
            raise HalationError(f"the text of {name} has {len(ids)} tokens, and Wan reads {TEXT_TOKENS}; shorten it")
        return tuple(ids)

    @property
    def vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()

    @cached_property
    def fingerprint(self) -> str:
        """Of all that decides an embedding, beside its tokens."""
        return f"{self._pipeline.weights_of('text_encoder').fingerprint} {dtype_name(self._dtype)}"

    def encode(self, texts: Sequence[TokenIds]) -> Iterator[Tensor]:
        """[tokens, width] on the CPU. One at a time, so that the numbers of a text never depend on the others."""
        if not texts:
            return
        encoder = self._load()
        try:
            for ids in texts:
                padded = torch.tensor([[*ids, *[self._tokenizer.pad_token_id] * (TEXT_TOKENS - len(ids))]])
                mask = torch.arange(TEXT_TOKENS)[None] < len(ids)
                with torch.no_grad():
                    states = encoder(padded.to(self.device), mask.to(self.device, torch.long)).last_hidden_state
                yield states[0, : len(ids)].to("cpu", copy=True)
        finally:
            del encoder
            release_cached(self.device)

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        folder = self._pipeline.fetch("tokenizer")
        try:
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # The tokenizers library raises plain exceptions.
            raise HalationError(f"{KEY}: cannot read the text tokenizer in {folder}: {first_line(error)}") from error
        # Without its files, transformers makes up a vocabulary of special tokens and the mark of a space.
        if not tokenizer.get_vocab().keys() - {"▁", *tokenizer.added_tokens_encoder}:
            raise HalationError(f"{KEY}: {folder} holds no vocabulary; {UNFINISHED}")
        if tokenizer.pad_token_id is None:
            raise HalationError(f"{KEY}: {folder} has no pad token in a tokenizer_config.json; {UNFINISHED}")
        return tokenizer

    def _load(self) -> Any:
        from transformers import UMT5EncoderModel

        self._pipeline.config("text_encoder")  # These two name a file that is missing or cut off.
        folder = self._pipeline.weights_of("text_encoder").folder
        try:
            loaded: Any = UMT5EncoderModel.from_pretrained(
                folder, dtype=self._dtype, use_safetensors=True, output_loading_info=True
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise HalationError(f"{KEY}: cannot load the text encoder in {folder}: {first_line(error)}") from error
        encoder, report = loaded
        if missing := report["missing_keys"]:  # transformers has filled them with random numbers.
            raise HalationError(f"{KEY}: {folder} does not fit its config: {min(missing)} is missing")
        return encoder.to(self.device).eval()
