"""The report's sections, and the document around them."""

import base64
import hashlib
import re
import time
from collections.abc import Callable
from itertools import islice

from halation.training.report.charts import line_chart, number, percent, share_bars
from halation.training.report.gallery import Gallery
from halation.training.report.history import History
from halation.training.report.markup import Html, join, note, tag
from halation.training.report.style import STYLE
from halation.training.run_folder import RunFolder

_LOSSES = ("train/loss", "val/loss", "val/loss_ema")
_NOT_CHARTED = ("mfu/steps_in_window",)
_MOST_CHARTS = 48
_MOST_SKIPPED = 200
_NEEDS_MFU = "The mfu callback measures this, and has not reported. It is set by callbacks.mfu.every_n."

# Were a string ever to get through as markup, it could still run nothing and fetch nothing.
_POLICY = (
    "default-src 'none'; img-src data:; media-src data:; base-uri 'none'; form-action 'none'; "
    f"style-src 'sha256-{base64.b64encode(hashlib.sha256(STYLE.encode()).digest()).decode()}'"
)


def render(run: RunFolder, history: History, gallery: Gallery) -> str:
    name = run.path.resolve().name
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{name} · Halation"),
        tag("style", Html(STYLE)),
    )
    written = note(f"Halation run, as of {time.strftime('%Y-%m-%d %H:%M UTC', time.gmtime())}")
    sections = {
        "Curves": _curves(history),
        "Where the time went": share_bars(history.phases) if any(history.phases.values()) else note(_NEEDS_MFU),
        "Samples": gallery.render(),
        "Skipped data": _skipped(run),
        "Config": _config(run),
    }
    body = tag(
        "body",
        tag("header", tag("h1", name), written, _headlines(history)),
        tag("main", *(tag("section", tag("h2", title), content) for title, content in sections.items())),
    )
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _utilisation_keys(history: History) -> list[str]:
    """`mfu/<hardware>` is told from the other keys under `mfu/` by its twin under `hfu/`."""
    hardware = [key.removeprefix("hfu/") for key in history.keys if key.startswith("hfu/")]
    return [key for name in hardware for key in (f"hfu/{name}", f"mfu/{name}") if key in history.keys]


def _headlines(history: History) -> Html:
    held_out = "val/loss_ema" if "val/loss_ema" in history.keys else "val/loss"
    figures: list[tuple[str, float | None, Callable[[float], str]]] = [
        ("Step", history.last_step, "{:,}".format),
        ("Training loss", history.latest("train/loss"), number),
        ("Held-out loss", history.latest(held_out), number),
        *(("MFU", history.latest(key), percent) for key in _utilisation_keys(history)[-1:]),
        ("Seconds a step", history.latest("mfu/avg_time_per_step_s"), "{:.3g}".format),
        ("Skipped steps", history.latest("train/skipped_steps"), number),
    ]
    tiles = (join(tag("dt", label), tag("dd", show(value))) for label, value, show in figures if value is not None)
    return tag("dl", *(tag("div", tile, class_="card") for tile in tiles), class_="tiles")


def _curves(history: History) -> Html:
    def chart(title: str, keys: list[str], **options: bool) -> str:
        curves = {key: history.curve(key) for key in keys}
        return line_chart(title, curves, history.last_step, **options) if curves else ""

    losses, utilisation = [key for key in _LOSSES if key in history.keys], _utilisation_keys(history)
    others = [key for key in history.keys if key not in (*losses, *utilisation, *_NOT_CHARTED)]
    main = chart("Loss", losses, wide=True), chart("MFU and HFU", utilisation, wide=True, is_share=True)
    unreadable, uncharted = history.unreadable_lines, len(others) - _MOST_CHARTS
    return join(
        "" if history.keys else note("No metrics have been recorded."),
        note(f"Lines of metrics.jsonl that are cut off or damaged, and left out: {unreadable:,}.")
        if unreadable
        else "",
        tag("div", *main, class_="wide"),
        tag("div", *(chart(key, [key]) for key in others[:_MOST_CHARTS]), class_="narrow"),
        note(f"Keys in metrics.jsonl that are not drawn: {uncharted:,}.") if uncharted > 0 else "",
    )


def _skipped(run: RunFolder) -> Html:
    if not run.skipped.exists() or not run.skipped.stat().st_size:
        return note("No file was skipped.")
    with run.skipped.open("rb") as file:
        lines = [line.decode(errors="backslashreplace").rstrip() for line in islice(file, _MOST_SKIPPED)]
        more = sum(1 for _ in file)
    listing = tag("div", tag("ul", *(tag("li", line) for line in lines)), class_="card")
    return join(listing, note(f"skipped.txt has {more:,} more.") if more else "")


def _config(run: RunFolder) -> Html:
    if not run.config.exists():
        return note("The run has no config.yaml.")
    sections = re.split(r"(?m)^(?=\w)", run.config.read_bytes().decode(errors="backslashreplace"))
    return tag("div", *(tag("pre", section) for section in sections if section), class_="card config")
