"""A Wan model's export, which diffusers' own pipeline loads, and its adapters for ComfyUI."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from halation.models.exporter import ADAPTER_FILE, ComfyUIFile, DiffusersLoader, PipelineExporter
from halation.models.tokens import Tokens
from halation.models.wan.adapter_files import EXPERTS, AdapterFile, LowRank, comfyui_file
from halation.models.wan.model import WanModel
from halation.pretrained.pipeline import OWN_KEY

_CLIP_TOKENS, _PROBES = 257, 16


class WanExporter(PipelineExporter):
    description = "a Wan model"
    absorbed_keys = (*PipelineExporter.absorbed_keys, "text_encoder", "image_encoder")
    model: WanModel

    @property
    def networks(self) -> Mapping[str, nn.Module]:
        return self.model.transformers

    def adapter_file(self, component: str) -> str:
        return ADAPTER_FILE.removesuffix(".safetensors") + self._ending(component)

    def shift(self) -> float | None:
        """A variant's own shift is not always that of its published scheduler."""
        return self.model.shift if self.model.pipeline.variant else super().shift()

    def portable_section(self, section: dict[str, Any], adapter: bool) -> dict[str, Any]:
        """A stored record without `ftfy` means that it is off."""
        kept = {key: value for key, value in section.items() if key != "ftfy" or value}
        return super().portable_section(kept, adapter)

    def transformer_config(self, base: dict[str, Any]) -> dict[str, Any]:
        causal, plain = self.model.config.causal, {key: value for key, value in base.items() if key != OWN_KEY}
        return plain | ({OWN_KEY: {"causal": causal.stated()}} if causal else {})

    def gaps(self) -> list[str]:
        if not (causal := self.model.config.causal):
            return []
        keys = ", ".join(f"`{key}={value}`" for key, value in causal.stated().items())
        return [
            f"The model is block-causal, with {keys}, in latent frames. diffusers and ComfyUI load its weights, but "
            "cannot sample it block by block."
        ]

    def notes(self) -> list[str]:
        if not (variant := self.model.pipeline.variant) or self.model.config.causal:
            return []
        recipe, trained = variant.recipe, [EXPERTS[name].replace("_", "-") for name in self.networks]
        low = f" (`guidance_scale_2={recipe.low_noise_cfg_scale:g}`)" if recipe.low_noise_cfg_scale else ""
        experts = f" Training changed the {' and the '.join(trained)} expert." * bool(self.model.boundary)
        return [
            f"The variant is `{variant.name}`, and the run's shift is {self.model.shift:g}.{experts} Wan's own code "
            f"samples it in {recipe.num_steps} steps, with a guidance of {recipe.cfg_scale:g}{low} against this "
            "negative prompt:",
            f"> {recipe.negative_prompt}",
        ]

    def sample_options(self) -> str:
        given = variant.given if (variant := self.model.pipeline.variant) else "text"
        return (
            super().sample_options()
            + " --input first.png" * (given != "text")
            + " --last-frame last.png" * (given == "ends")
        )

    def loader(self) -> DiffusersLoader:
        takes_frames = (variant := self.model.pipeline.variant) and variant.given != "text"
        name = "WanImageToVideoPipeline" if takes_frames else "WanPipeline"
        return DiffusersLoader(name, True, "pipeline.load_lora_weights")

    def own_output(self) -> Tokens:
        return {component: self._call(network) for component, network in self.networks.items()}

    def diffusers_output(self, folder: Path, adapter: bool) -> Tokens:
        from diffusers import WanPipeline

        load = partial(self.load_with_diffusers, "WanTransformer3DModel", folder, adapter)
        loaded = {component: load(component) for component in self.networks}
        for component, transformer in loaded.items() if adapter else ():
            others: Any = dict.fromkeys(("tokenizer", "text_encoder", "vae", "scheduler"))
            pipeline: Any = WanPipeline(transformer=transformer, **others)
            pipeline.load_lora_weights(str(folder), weight_name=self.adapter_file(component))
        with self.streamed:
            return {component: self._call(transformer) for component, transformer in loaded.items()}

    def comfyui_files(self) -> dict[str, ComfyUIFile]:
        found, scale = {}, self.model.config.lora.scale
        for component in self.networks:
            layers = {
                name: LowRank(layer.lora_A.default.weight.detach(), layer.lora_B.default.weight.detach() * scale)
                for name, layer in self._adapted(component)
            }
            found[component] = ComfyUIFile(self._ending(component), *comfyui_file(layers, self._expert(component)))
        return found

    def comfyui_changes(self, component: str, path: Path) -> Iterator[tuple[Tensor, Tensor]]:
        layers, generator = dict(self._adapted(component)), torch.Generator().manual_seed(0)
        stored = AdapterFile(path).layers(layers)
        for name, layer in layers.items():
            x = torch.randn(_PROBES, layer.in_features, generator=generator)
            ours = layer.lora_B.default(layer.lora_A.default(x)) * layer.scaling["default"]
            yield x @ stored[name].down.T @ stored[name].up.T if name in stored else torch.zeros_like(ours), ours

    def _adapted(self, component: str) -> Iterator[tuple[str, Any]]:
        return ((name, layer) for name, layer in self.networks[component].named_modules() if hasattr(layer, "lora_A"))

    def _expert(self, component: str) -> str | None:
        return EXPERTS[component] if self.model.boundary else None

    def _ending(self, component: str) -> str:
        return f"_{expert}.safetensors" if (expert := self._expert(component)) else ".safetensors"

    def _call(self, transformer: Any) -> Tensor:
        random, sizes = partial(torch.randn, generator=torch.Generator().manual_seed(0)), transformer.config
        latents, text = random(1, sizes.in_channels, 2, 4, 6), random(1, *self.model.encoders["text"].shape)
        pictures = (2, sizes.pos_embed_seq_len // 2) if sizes.pos_embed_seq_len else (1, _CLIP_TOKENS)
        features = random(*pictures, sizes.image_dim) if sizes.image_dim else None
        return transformer(latents, torch.tensor([600.0]), text, features).sample
