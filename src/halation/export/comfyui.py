"""A run's adapters as ComfyUI reads them: one file for each transformer, and nothing beside it."""

from contextlib import ExitStack
from pathlib import Path

from halation import files
from halation.errors import HalationError
from halation.export.check import Agreement, check_comfyui
from halation.export.weights import Rounding
from halation.models.exporter import Exporter
from halation.pretrained.writing import save


def write_comfyui(exporter: Exporter, rounding: Rounding, stem: Path) -> tuple[list[Path], Agreement]:
    """Each file's path begins with `stem`. None appears until all are checked."""
    contents = exporter.comfyui_files()
    paths = {component: stem.with_name(f"{stem.name}{file.ending}") for component, file in contents.items()}
    with ExitStack() as stack:
        written = {component: stack.enter_context(files.atomic(path)) for component, path in paths.items()}
        if taken := [path for path in paths.values() if path.exists()]:
            raise HalationError(f"{taken[0]} exists; remove it, or give another --out")
        for component, (_, tensors, metadata) in contents.items():
            save({name: rounding(name, value) for name, value in tensors.items()}, written[component], metadata)
        return list(paths.values()), check_comfyui(exporter, written, rounding.epsilon)
