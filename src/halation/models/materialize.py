"""The one place that adapts, casts, checkpoints, offloads, compiles, shards, allocates and fills a network."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from torch import Tensor, nn

from halation.devices import require_compiler
from halation.errors import HalationError
from halation.models.checkpointing import SelfCheckpointing, checkpoint_blocks
from halation.models.config import FineTuneConfig, adapters_of
from halation.models.denoiser import Denoiser
from halation.models.lora import is_adapter
from halation.models.offload import OffloadConfig, offload_blocks
from halation.models.quantize import freeze_linears, frozen_matrices
from halation.models.weights import allocate
from halation.parallel.layout import Layout
from halation.parallel.sharding import fill, shard

Weights = Callable[[Denoiser], None]  # fills an allocated network


@dataclass(frozen=True)
class Placement:
    layout: Layout = field(default_factory=Layout)
    training: bool = False
    compile: bool = False
    one_shape: bool = False  # whether every step has the same shapes, for which the compiler may specialise


def materialize(model: Denoiser, placement: Placement, weights: Weights | None) -> None:
    """Without `weights`, the network stays on the meta device, as a plan needs it."""
    _check_network(model)
    layout, trains = placement.layout, placement.training and not model.is_frozen
    model.check_sequence_parallel(layout.sequence.size, layout.world.size)
    model.sequence = layout.sequence
    check_memory_settings(model, trains, placement.compile)
    model.add_adapters()
    cast_weights(model, trains)
    offload = _store_frozen(model)
    offload_blocks(model.network, model.block_stacks, offload if trains else OffloadConfig(blocks=offload.blocks))
    for stack in model.block_stacks if trains and not offload.activations else ():
        checkpoint_blocks(stack, model.config.activation_checkpointing)
    if trains and placement.compile:
        require_compiler(model.device, "trainer.compile")
        for block in model.blocks:  # They share one graph, so depth adds no compile time.
            block.compile(dynamic=False if placement.one_shape else None)
    if layout.mesh:
        shard(model.network, model.blocks, layout.mesh, model.precision, frozen_matrices(model.network))
    if weights:
        allocate(model.network, model.device, _shared_base(model))
        weights(model)
    if model.is_frozen:
        model.requires_grad_(False)
    model.train(trains)


def starting_weights(seed: int) -> Weights:
    return lambda model: model.stored.fill(model) if model.stored else fill_initial(model, seed)


def fill_initial(model: Denoiser, seed: int) -> None:
    fill(model.network, model.initial_weights(seed), is_adapter if model.base_owner else bool)


def _shared_base(model: Denoiser) -> nn.Module | None:
    return model.base_owner.network if model.base_owner else None


def cast_weights(model: Denoiser, trains: bool) -> None:
    """Trained weights stay in float32. A frozen base takes the run's precision, and so do the matrices of the blocks
    in a model that will not be trained, as autocast would round them anyway."""
    if adapters_of(model.config).rank:
        chosen = {value for value in model.network.parameters() if not value.requires_grad}
    else:
        chosen = {value for block in model.blocks for value in block.parameters() if value.ndim > 1 and not trains}
    store_in_precision(model, chosen)


def store_in_precision(model: Denoiser, chosen: Collection[Tensor]) -> None:
    """Cast these weights, which are not trained, but for those that the family keeps in float32."""
    for name, value in model.network.named_parameters():
        if value in chosen and value.dtype != model.precision and not any(map(name.__contains__, model.keep_in_fp32)):
            value.requires_grad_(False)  # FSDP2 wants one dtype among those that take gradients.
            value.data = value.data.to(model.precision)


def _store_frozen(model: Denoiser) -> OffloadConfig:
    """Replace the linear layers whose matrices are quantised or offloaded, and return what is to be offloaded."""
    if not isinstance(config := model.config, FineTuneConfig):
        return OffloadConfig()
    for stack in model.block_stacks:
        for block in stack if config.quantize else stack[len(stack) - config.offload.blocks :]:
            if not config.lora.rank:  # Such a model is not being trained.
                block.requires_grad_(False)
            freeze_linears(block, model.precision, config.quantize)
    return config.offload


def checkpoints_itself(model: Denoiser) -> bool:
    return all(isinstance(block, SelfCheckpointing) for block in model.blocks)


def check_memory_settings(model: Denoiser, trains: bool, compile: bool) -> None:
    config, mode = model.config, model.config.activation_checkpointing.mode
    if trains and mode == "auto":
        raise HalationError("only halation.train and a plan can settle model.activation_checkpointing.mode=auto")
    if trains and mode == "attention" and not checkpoints_itself(model):
        raise HalationError(
            f"model.activation_checkpointing.mode is attention, which {type(model).__name__} does not have; use auto, "
            "selective or full"
        )
    if not isinstance(config, FineTuneConfig):
        return
    offload, depth = config.offload, min(map(len, model.block_stacks))
    of_frozen = {"model.quantize": config.quantize, "model.offload.blocks": offload.blocks}
    for key in filter(of_frozen.get, of_frozen):
        if trains and not config.lora.rank:
            raise HalationError(
                f"{key} is for frozen weights, and this run trains all; set model.lora.rank, or remove it"
            )
        if model.has_experts:
            raise HalationError(f"{key} does not reach the weights of a mixture of experts; remove it")
    if offload.blocks > depth:
        raise HalationError(f"model.offload.blocks is {offload.blocks}, and the model has {depth}; use at most that")
    if trains and offload.activations and mode != "full":
        raise HalationError(
            f"model.offload.activations moves the checkpoints of whole blocks, and model.activation_checkpointing.mode "
            f"is {mode}; set it to full"
        )
    eager = of_frozen | {"model.offload.activations": offload.activations}
    # A block that has a `compile` of its own compiles only parts, which lie between its linear layers.
    compiles_whole = trains and compile and any(type(block).compile is nn.Module.compile for block in model.blocks)
    if compiles_whole and (obstacle := next(filter(eager.get, eager), None)):
        raise HalationError(f"trainer.compile cannot compile a block under {obstacle}; remove one of the two")


def _check_network(model: Denoiser) -> None:
    weights, family = [value for _, value in model.network.named_parameters(remove_duplicate=False)], type(model)
    faults = {
        "keep its repeated layers in an nn.ModuleList named `blocks`": not any(
            isinstance(getattr(each, "blocks", None), nn.ModuleList)
            for each in (model.network, *model.network.children())
        ),
        "be built under torch.device('meta'); `initial_weights` gives its values": not all(w.is_meta for w in weights),
        "not share a weight between two layers, as allocating it would part them": len(set(weights)) < len(weights),
        "give a scalar parameter the shape [1], as sharding splits the first axis": not all(w.ndim for w in weights),
        "keep no running statistics, which would differ between ranks; use GroupNorm or LayerNorm": any(
            getattr(layer, "track_running_stats", False) for layer in model.network.modules()
        ),
    }
    if found := [fault for fault, is_found in faults.items() if is_found]:
        raise HalationError(f"the network of {family.__name__} must {found[0]}")
