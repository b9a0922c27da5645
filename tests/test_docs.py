import re
from pathlib import Path

import yaml
from pydantic import BaseModel

from halation.training.config import Config

DOCS = Path(__file__).parents[1] / "docs"


def defaults(section, prefix=""):
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from defaults(field.annotation, f"{prefix}{name}.")
        elif field.is_required():
            yield prefix + name, "required"
        else:
            yield prefix + name, section.model_construct().model_dump(mode="json", include={name})[name]


def test_the_config_page_has_every_key_with_its_default():
    rows = re.findall(r"^\| `([\w.]+)`[ *]*\| `?([^`|]+?)`? \|", (DOCS / "config.md").read_text(), re.MULTILINE)
    assert {key: yaml.safe_load(default) for key, default in rows} == dict(defaults(Config))
