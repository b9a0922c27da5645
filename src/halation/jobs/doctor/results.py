"""What a check finds on one rank, and on all of them."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

Status = Literal["ok", "warning", "failed"]  # from best to worst


class Finding(NamedTuple):
    status: Status
    detail: str


class Result(NamedTuple):
    name: str
    status: Status
    detail: str


def merge(name: str, findings: Sequence[Finding | None]) -> Result:
    """The worst status of the ranks, with its details first. None is a rank that was stopped because another failed."""
    ranks: dict[Finding, list[int]] = {}
    for rank, finding in enumerate(findings):
        if finding:
            ranks.setdefault(finding, []).append(rank)
    worst, *others = ordered = sorted(ranks, key=lambda finding: -get_args(Status).index(finding.status))
    if len(findings) == 1 or (not others and worst.status == "ok"):
        return Result(name, *worst)
    return Result(name, worst.status, "\n".join(f"{_named(ranks[each])}: {each.detail}" for each in ordered))


def _named(ranks: list[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}"


def describe(result: Result) -> str:
    head = f"{result.status:<8} {result.name:<24} "
    return head + textwrap.indent(result.detail, " " * len(head)).lstrip()


def summarise(results: Sequence[Result]) -> str:
    counts = Counter(result.status for result in results)
    return f"{counts['ok']} ok, {counts['warning']} with a warning, {counts['failed']} failed."
