"""Every numeric key and option, found from the code's own declarations, and the page that states the keys' limits."""

import math
from typing import NamedTuple

import typer
from pydantic.json_schema import GenerateJsonSchema

from halation.cli import app
from halation.limits import MAX_SIDE
from halation.run.callbacks import BUILT_IN, keys_of
from halation.run.config import BUILT_IN_MODELS, Config
from halation.run.model import OBJECTIVE_KEYS

INTRODUCTION = f"""# Limits

Every number in a config has a limit, far above what a real job needs, so that a slip of the hand is refused at once
and by name. [Commands](commands.md) gives the limits of the options. Each side of a size, in a key or an option, is at
most {MAX_SIDE:,} pixels. Only a scale of guidance and a strength may be negative, and no number may be NaN or infinite.

A stored run whose config is past a limit still opens, and the limit takes the value's place.
To resume it, lower the key.
"""


class Key(NamedTuple):
    path: tuple  # A 0 stands for an item of a list, and "*" for any key of a mapping.
    kind: str  # of the model or the objective that has it
    is_integer: bool
    limit: float
    is_below: bool  # whether the limit itself is refused

    @property
    def name(self):
        return ".".join(map(str, self.path))


class AnySchema(GenerateJsonSchema):
    def handle_invalid_for_json_schema(self, schema, error_info):
        return {}


def _numbers(node, root, path):
    node = root["$defs"][node["$ref"].rpartition("/")[2]] | node if "$ref" in node else node
    if node.get("type") in ("integer", "number"):
        limit = node.get("maximum", node.get("exclusiveMaximum", math.inf))
        yield path, node["type"] == "integer", limit, "exclusiveMaximum" in node
    children = [*node.get("properties", {}).items(), *enumerate(node.get("prefixItems", ()))]
    children += [(name, node[key]) for name, key in ((0, "items"), ("*", "additionalProperties")) if key in node]
    for name, child in children:
        yield from _numbers(child, root, (*path, name)) if isinstance(child, dict) else ()
    for other in node.get("anyOf", ()):
        yield from _numbers(other, root, path)


def numeric_keys():
    sections = [((), "", Config), *((("model",), *each) for each in BUILT_IN_MODELS.items())]
    sections += [(("objective",), *each) for each in OBJECTIVE_KEYS.items()]
    sections += [(("callbacks", name), "", keys_of(kind)) for name, kind in BUILT_IN.items()]
    found = []
    for prefix, kind, section in sections:
        schema = section.model_json_schema(schema_generator=AnySchema)
        found += [Key(path, kind, *rest) for path, *rest in _numbers(schema, schema, prefix)]
    return [key for key in found if "warmup_resolutions" not in key.path]  # Its numbers are the names of tiers.


def numeric_options():
    """Return each one's command and click's record of it."""
    commands = typer.main.get_command(app).commands
    return [
        (name, x) for name in commands for x in commands[name].params if x.type_descriptor.annotation in (int, float)
    ]


def shown(limit):
    for base in (10, 2) if limit >= 10**9 else ():
        if base ** (power := round(math.log(limit, base))) - limit in (0, 1):
            return f"{base}^{power}" + " - 1" * (base**power - limit == 1)
    return f"{limit:,}".removesuffix(".0")


def key_reference():
    by_limit = {}
    for key in sorted(numeric_keys(), key=lambda key: (key.limit, not key.is_below)):
        name = ".".join(part for part in key.path if part not in (0, 1, "*"))
        by_limit.setdefault("Below " * key.is_below + shown(key.limit), {})[f"`{name}`"] = None
    rows = [f"| {limit} | {', '.join(names)} |" for limit, names in by_limit.items()]
    return "\n".join([INTRODUCTION, "| At most | Keys |", "|---|---|", *rows]) + "\n"
