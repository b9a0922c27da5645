import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from halation.cli.options import AsJson, Hardware, HostMemory, Memory, Overrides
from halation.limits import MAX_RANKS
from halation.terminal import printable


def plan(
    config: Annotated[Path, Argument(help="A YAML file, as for train. Its paths may be left as ???.")],
    overrides: Overrides = None,
    hardware: Hardware = None,
    devices: Annotated[int, Option(max=MAX_RANKS, help="How many processes torchrun would start, over all nodes.")] = 1,
    memory: Memory = None,
    host_memory: HostMemory = None,
    as_json: AsJson = False,
) -> None:
    """Say whether a config fits, what to change if not, and how long it will take."""
    from halation.config_file import require_config

    require_config(config)  # The next import loads torch, which takes seconds.
    from halation.plan import describe, plan

    result = plan(config, overrides or (), hardware, devices, memory, host_memory)
    print(json.dumps(asdict(result)) if as_json else printable(describe(result)))
