import json
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from halation.cli.options import AsJson
from halation.limits import MAX_RANKS, MAX_STREAMED_FRAMES

_COLUMNS = {
    "rank": "{sp_rank}",
    "keep_latents": "[{keep_start}, {keep_end})",
    "halo_start": "{halo_start}",
    "raw_window": "[{raw_start}, {raw_end})",
    "raw_frames": "{raw_frames}",
    "drop_latents": "{drop_latents}",
}


def halo(
    config: Annotated[Path | None, Option(help="A config of Halation's or LongLive's. Flags override it.")] = None,
    sp_size: Annotated[int | None, Option(min=1, max=MAX_RANKS, help="Ranks that share a clip; 1 by default.")] = None,
    halo_latents: Annotated[
        int | None, Option(min=0, max=MAX_STREAMED_FRAMES, help="How early a window starts; 28 by default.")
    ] = None,
    latent_frames: Annotated[
        int | None, Option(min=1, max=MAX_STREAMED_FRAMES, help="The clip's length F in latents.")
    ] = None,
    raw_frames: Annotated[
        int | None, Option(min=1, max=MAX_STREAMED_FRAMES, help="Its length in pixel frames; 4(F-1)+1 by default.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the frames that each rank encodes with a halo, what that costs, and whether it is exact."""
    from halation.jobs.halo import plan_halo

    plan = plan_halo(config, sp_size, halo_latents, latent_frames, raw_frames)
    print(json.dumps(plan, indent=2) if as_json else "\n\n".join([_settings(plan), _table(plan), _verdict(plan)]))


def _settings(plan: dict[str, Any]) -> str:
    settings = takewhile(lambda item: item[0] != "rank_metas", plan.items())
    return "\n".join(f"{name}: {value}" for name, value in settings if value is not None)


def _table(plan: dict[str, Any]) -> str:
    rows = [list(_COLUMNS), *([form.format(**meta) for form in _COLUMNS.values()] for meta in plan["rank_metas"])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _verdict(plan: dict[str, Any]) -> str:
    least, ranks, latents = plan["least_exact_halo"], plan["sp_size"], plan["total_latent_frames"]
    if not plan["exact"]:
        exact = f"no; use a halo of at least {least}, or the ring"
    elif plan["halo_latents"] < least:
        exact = f"yes, as every window starts at frame 0; other plans need a halo of {least}"
    else:
        exact = f"yes, as is any halo of at least {least}"
    lines = [
        f"Total work: {plan['total_work']:.2f}x",
        f"Best speed-up: {plan['best_speedup']:.2f}x",
        f"Exact: {exact}",
    ]
    if ranks > latents:
        lines.append(f"Idle ranks: {ranks - latents}, as there are fewer latents than ranks")
    if unused := plan["total_raw_frames"] - plan["rank_metas"][-1]["raw_end"]:
        lines.append(f"Unused raw frames: the last {unused}")
    return "\n".join(lines)
