"""The passes as AOTInductor packages, exported with every size left free."""

import tempfile
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from halation.tokenizer.tuned.jit import INDUCTOR_OPTIONS
from halation.tokenizer.tuned.passes import RECIPES, Function

# All different and above 1, or the export would take a coincidence for a rule. Short outer axes make Inductor share
# out the inner loops too.
_EXAMPLE_LENGTHS = {"b": 3, "l": 22, "r": 4099, "h": 2053, "c": 200}


class _Module(nn.Module):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self._function = function

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        return self._function(*inputs)


def build_package(name: str, dtype: torch.dtype, device: torch.device) -> bytes:
    function, arguments, tile = RECIPES[name]
    lengths = _EXAMPLE_LENGTHS | {"t": tile or 0}
    examples = tuple(torch.zeros([lengths[axis] for axis in axes], dtype=dtype, device=device) for axes in arguments)
    free = tuple(
        {index: torch.export.Dim.DYNAMIC for index, axis in enumerate(axes) if axis != "t"} for axes in arguments
    )
    program = torch.export.export(_Module(function), examples, dynamic_shapes=(free,))
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # PyTorch's, about its own code
        path = Path(folder) / f"{name}.pt2"
        torch._inductor.aoti_compile_and_package(
            program, package_path=str(path), inductor_configs=dict(INDUCTOR_OPTIONS)
        )
        return path.read_bytes()


def load_package(package: bytes, device: torch.device) -> Function:
    """Without `aoti_load_package`, which runs the compiler to check the CPU; the store's key has settled that."""
    with tempfile.NamedTemporaryFile(suffix=".pt2") as file:
        file.write(package)
        file.flush()
        # Single-threaded means one caller at a time, which spares a lock; the kernels still use every core.
        single_threaded, runners, index = True, 1, -1 if device.index is None else device.index
        loader = torch._C._aoti.AOTIModelPackageLoader(file.name, "model", single_threaded, runners, index)
    return lambda *inputs: loader.run(list(inputs))
