from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from halation.cli.options import Ema, MovedBase, MovedTokenizer, Renames, parse_renames
from halation.errors import require_extra
from halation.limits import MAX_SEED, MAX_SOLVER_STEPS


def serve(
    run: Annotated[Path, Argument(help="A run folder or an export.")],
    host: Annotated[str, Option(help="The address to listen on. The server checks no key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    num_steps: Annotated[int, Option(min=1, max=MAX_SOLVER_STEPS, help="The solver's steps.")] = 4,
    seed: Annotated[int, Option(min=0, max=MAX_SEED, help="Of the noise that each chunk starts from.")] = 0,
    rename: Renames = None,
    ema: Ema = True,
    tokenizer: MovedTokenizer = None,
    base: MovedBase = None,
) -> None:
    """Serve a robot's policy over openpi's websocket protocol."""
    for module in ("websockets", "msgpack"):
        require_extra(module, "robot")
    renames = parse_renames(rename)
    from halation.run.inference import load
    from halation.serving.server import serve_policy

    serve_policy(load(run, ema=ema, tokenizer=tokenizer, base=base).policy(num_steps, seed=seed), host, port, renames)
