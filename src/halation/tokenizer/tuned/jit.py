"""The passes under torch.compile."""

import torch

from halation.tokenizer.tuned.passes import RECIPES, Function

# Room for 32 input shapes, each of which meets a pass in up to 64 forms over its layers and chunks.
_RECOMPILE_LIMIT = 32 * 64
_DYNAMO_SETTINGS = {
    "recompile_limit": _RECOMPILE_LIMIT,
    "accumulated_recompile_limit": _RECOMPILE_LIMIT,
    "specialize_int": True,  # Tiles and the transforms' factors are constants, even where sizes are not.
    "specialize_float": True,
}

# Inductor shares out only as many loops as its first shapes need to fill the threads. Planning for many threads shares
# out all of them, so that later shapes with short outer loops still use every core.
INDUCTOR_OPTIONS = {"cpp.dynamic_threads": True, "cpp.threads": 256}


def compile_passes(dynamic: bool | None) -> dict[str, Function]:
    """`dynamic` is for the norms. The transforms stream through memory, and gain nothing from fixed shapes."""
    return {name: _compile(function, True if tile else dynamic) for name, (function, _, tile) in RECIPES.items()}


def _compile(function: Function, dynamic: bool | None) -> Function:
    compiled = torch.compile(function, dynamic=dynamic, fullgraph=True, options=dict(INDUCTOR_OPTIONS))

    def run(*inputs: torch.Tensor) -> list[torch.Tensor]:
        with torch._dynamo.config.patch(_DYNAMO_SETTINGS):
            return compiled(*inputs)

    return run
