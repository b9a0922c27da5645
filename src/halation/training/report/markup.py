"""HTML in which every string is text, unless `tag` has made it."""

from html import escape

_VOID = ("img", "meta")


class Html(str):
    """Markup that needs no more escaping."""


def join(*children: str) -> Html:
    return Html("".join(child if isinstance(child, Html) else escape(child) for child in children))


def tag(name: str, /, *children: str, **attributes: object) -> Html:
    """`class_` gives `class`, and `aria_label` gives `aria-label`."""
    pairs = "".join(f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"' for key, value in attributes.items())
    return Html(f"<{name}{pairs}>" if name in _VOID else f"<{name}{pairs}>{join(*children)}</{name}>")


def note(*children: str) -> Html:
    return tag("p", *children, class_="note")
