"""Classes that a table or a shard gives, by name or by number."""

import re
import reprlib
from dataclasses import replace

from halation.data.readers.captions import is_blank
from halation.data.records import Listing, Note

MAX_CLASS_ID = 65_535  # The model has an embedding for every id up to the largest.

# Spreadsheets and data frames also save 3 as 3.0, 3,00 or 3E+00. "3,000" is ambiguous, and is left as a name.
_NUMBER = re.compile(r"[+-]?\d{1,15}([.,]\d{1,2})?|\d(\.\d+)?[eE]\+\d\d")


def whole_number(value: object) -> int | None:
    if not isinstance(value, str | int | float) or not _NUMBER.fullmatch(text := str(value).strip()):
        return None
    number = float(text.replace(",", "."))
    return int(number) if number.is_integer() else None


def clean_label(value: object, path: str, place: str, notices: list[Note]) -> str | None:
    """An unfit label costs a sample only its class, which most models never read."""
    if is_blank(value):
        return None
    if isinstance(value, str | int | float):
        return str(value).strip()
    reason = f"has a label that is neither a name nor a number, and so has no class: {reprlib.repr(value)}"
    notices.append(Note(path, f"{place} {reason}"))
    return None


def number_classes(listing: Listing, path: str) -> None:
    """Where every label is a whole number, make it the id of its class."""
    labels = {record.label for record in listing.records if record.label is not None}
    ids = {label: number for label in labels if (number := whole_number(label)) is not None}
    if not ids:
        return
    if unfit := [label for label in labels if not 0 <= ids.get(label, -1) <= MAX_CLASS_ID]:
        reason = f"has the label {reprlib.repr(min(unfit))}, which is not a number from 0 to {MAX_CLASS_ID:,}"
        listing.notices.append(Note(path, f"{reason}, so class ids follow the sorted names"))
        return
    listing.class_names = [str(number) for number in range(max(ids.values()) + 1)]
    respelled = {label: str(number) for label, number in ids.items() if label != str(number)}
    listing.records = [
        replace(record, label=respelled[record.label]) if record.label in respelled else record
        for record in listing.records
    ]
