"""What an export needs to know of a family. The base class writes Halation's own format."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from halation.data.batch import stand_in_batch
from halation.errors import HalationError, first_line
from halation.models.config import FineTuneConfig
from halation.models.denoiser import Denoiser
from halation.models.lora import is_adapter, plain_name
from halation.models.streaming import StreamedWeights, parameters_on_meta
from halation.models.tokens import Tokens
from halation.parallel.sharding import take_rows
from halation.pretrained.stored import StoredWeights

ADAPTER_FILE = "pytorch_lora_weights.safetensors"
FOLDER = "path/to/this/folder"  # in a model card
HEADS_FILE = "heads.safetensors"  # what a LoRA run trained whole
INSIDE = "./"  # opens a path from the export's own folder


class DiffusersLoader(NamedTuple):
    """How the model card's code loads an export."""

    class_name: str
    is_pipeline: bool  # False if only the transformer can be loaded
    load_adapter: str  # the method, with the object that has it
    arguments: str = ""  # further ones of `from_pretrained`, each after a comma


class ComfyUIFile(NamedTuple):
    ending: str  # of its name
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


class Exporter:
    description, class_name = "a diffusion transformer", "HalationDenoiser"

    def __init__(self, model: Denoiser) -> None:
        self.model, self.streamed = model, StreamedWeights()

    @property
    def networks(self) -> Mapping[str, nn.Module]:
        """The trained parts of the network, by their components in a pipeline."""
        return {"transformer": self.model.network}

    def stream_base(self, seed: int) -> None:
        """Say where the frozen weights under the adapters are read from."""
        self.streamed.add(self.model.network, dict(self.model.initial_weights(seed)).__getitem__)

    def stream_folder(self, network: nn.Module, folder: Path, rename: Callable[[str], str] = str) -> None:
        """Let a network read its weights from a component of an export."""
        stored = StoredWeights(folder, "the export")
        stored.check_fit({rename(name): value.shape for name, value in network.state_dict().items()})
        self.streamed.add(network, lambda name: stored[rename(name)])

    def adapter_file(self, component: str) -> str:
        return ADAPTER_FILE

    def shift(self) -> float | None:
        """Return the run's, if the base's scheduler may have another."""
        return config.shift if isinstance(config := self.model.config, FineTuneConfig) else None

    def stored_name(self, name: str) -> str:
        return plain_name(name)

    def transformer_config(self, base: dict[str, Any]) -> dict[str, Any]:
        """`base` is the config of the pretrained transformer, or empty."""
        return base or {"_class_name": self.class_name}

    def write_own_components(self, folder: Path) -> dict[str, list[str]]:
        """Write the components that the run named itself, and return their entries for the pipeline's index."""
        return {}

    def write_scratch_components(self, folder: Path) -> dict[str, Any]:
        """Write what a pretrained pipeline would have brought, and return the pipeline's index."""
        return {"_class_name": f"{self.class_name}Pipeline"}

    def portable_section(self, section: dict[str, Any], adapter: bool) -> dict[str, Any]:
        """Return the `model` section that opens the export."""
        return section

    def notes(self) -> list[str]:
        """Return paragraphs for the model card."""
        classes = "A class id is a place in `data.class_names` of `halation.json`. "
        return [classes * (self.model.config.data_needs().condition == "classes") + "diffusers can load only `vae/`."]

    def commands(self) -> list[str]:
        """Return those that the model card shows."""
        return [f"halation sample {FOLDER} --out samples {self.sample_options()}"]

    def sample_options(self) -> str:
        """Return those of `halation sample` for the model card."""
        return '--prompt "..."' if self.model.config.data_needs().condition == "captions" else "--class-ids 0"

    def gaps(self) -> list[str]:
        """Return what diffusers cannot do with the export, although its user might expect it to."""
        return []

    def loader(self) -> DiffusersLoader | None:
        return None

    def own_output(self) -> Tokens:
        """Return the network's output for a fixed input."""
        model, facts = self.model, self.model.facts
        shape = (1, model.tokenizer.latent_ch, *model.tokenizer.latent_grid(facts.size, min(facts.frames, 5)))
        batch = stand_in_batch([0], model.device, facts.fps)
        latents = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        for embeddings in model.embeddings.values():  # An encoder is not part of the export.
            embeddings.stand_in = lambda shape: torch.randn(shape, generator=torch.Generator().manual_seed(1))
        inputs = model.prepare(batch, latents, model.rng(batch, latents))
        return model.predict(inputs, inputs.clean, torch.tensor([0.6])).velocity

    def diffusers_output(self, folder: Path, adapter: bool) -> Tokens | None:
        """Return the output for the same input of the export as diffusers loads it, or None if diffusers cannot."""
        return None

    def comfyui_files(self) -> dict[str, ComfyUIFile]:
        """Return the adapters of each of `networks`."""
        raise HalationError(f"--format comfyui is for Wan's adapters, and this is {self.description}; leave it out")

    def comfyui_changes(self, component: str, path: Path) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield what each adapted layer adds to its output for a fixed input: by the file, and by the network."""
        raise NotImplementedError

    def trained_tensors(self) -> dict[str, dict[str, Tensor]]:
        """Return those of a LoRA model, by the file and the name that each has in an adapter's folder."""
        found: dict[str, dict[str, Tensor]] = {}
        for component, network in self.networks.items():
            for name, value in network.named_parameters():
                if value.requires_grad and is_adapter(name):
                    key = f"transformer.{self.stored_name(name).replace('.default.', '.')}"
                    found.setdefault(self.adapter_file(component), {})[key] = value.detach()
                elif value.requires_grad:
                    found.setdefault(HEADS_FILE, {})[self.stored_name(name)] = value.detach()
        return found

    def read_adapter(self, folder: Path) -> None:
        for file, targets in self.trained_tensors().items():
            try:
                stored = load_file(folder / file)
            except (OSError, SafetensorError) as error:
                raise HalationError(f"cannot read {folder / file}, which may be absent or cut off: {error}") from error
            if {name: value.shape for name, value in stored.items()} != {name: t.shape for name, t in targets.items()}:
                raise HalationError(f"{folder / file} does not fit the config beside it; export the run again")
            for name, target in targets.items():
                take_rows(target, stored[name])


class PipelineExporter(Exporter):
    """A whole export is a pipeline, from which the family can start as it does from a published one."""

    absorbed_keys: tuple[str, ...] = ("lora", "quantize", "revision")  # Its own files take the place of these.

    def stream_base(self, seed: int) -> None:
        assert self.model.pipeline
        for component, network in self.networks.items():
            self.streamed.add(network, partial(self._read, self.model.pipeline.weights_of(component)))

    def _read(self, stored: Mapping[str, Tensor], name: str) -> Tensor:
        return stored[self.stored_name(name)]

    def portable_section(self, section: dict[str, Any], adapter: bool) -> dict[str, Any]:
        if adapter:
            return section | {"lora": {key: value for key, value in section["lora"].items() if key != "init"}}
        kept = {key: value for key, value in section.items() if key not in self.absorbed_keys}
        if section.get("quantize"):  # Its blocks are now twice as large, so half as many may stay on the device.
            blocks, offload = len(self.model.block_stacks[0]), kept.get("offload", {})
            kept["offload"] = offload | {"blocks": blocks - max(blocks - offload.get("blocks", 0), 0) // 2}
        return kept | {"pretrained": INSIDE}

    def notes(self) -> list[str]:
        return []

    def load_with_diffusers(self, class_name: str, folder: Path, adapter: bool, component: str = "transformer") -> Any:
        """Return the export's transformer in float32, or for an adapter that of its base. It runs inside `streamed`."""
        import diffusers

        kind, base = getattr(diffusers, class_name), self.model.pipeline if adapter else None
        with parameters_on_meta():
            network = kind.from_config(base.config(component) if base else kind.load_config(folder / component))
        if base:
            self.streamed.add(network, base.weights_of(component).__getitem__)
        else:
            self.stream_folder(network, folder / component)
            _check_loads(kind, folder / component)
        return network.eval()


def _check_loads(kind: Any, folder: Path) -> None:
    """Let diffusers' loader find every weight. On the meta device and in the stored dtype, it reads next to none."""
    if not find_spec("accelerate"):  # Without it, diffusers loads no such model from any folder.
        return
    stored = StoredWeights(folder, "the export")
    dtype = stored.dtype(max(stored, key=lambda name: math.prod(stored.shape(name))))
    options = {"device_map": {"": "meta"}, "dtype": dtype, "use_safetensors": True, "output_loading_info": True}
    try:
        faults = [f"{name} is missing" for name in kind.from_pretrained(folder, **options)[1]["missing_keys"]]
    except (OSError, ValueError, LookupError, RuntimeError) as error:
        faults = [first_line(error)]
    if faults:
        raise HalationError(
            f"the export is wrong, and is not kept. diffusers cannot load its {folder.name}: {faults[0]}; this is a "
            "fault in Halation, so please report it"
        )


def exporter_of(model: Denoiser) -> Exporter:
    return (model.config.exporter() or Exporter)(model)
