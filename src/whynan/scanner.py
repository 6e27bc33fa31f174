"""What a scan found. `whynan scan --json` prints a `ScanResult`, field for field."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass
from typing import Literal, get_args

from whynan.support.excerpts import printable
from whynan.support.numbers import plural
from whynan.support.printout import columns

# In the order they are reported.
Kind = Literal[
    "load-error",
    "non-finite",
    "empty",
    "constant",
    "beyond-float16",
    "scale-outlier",
    "odd-shape",
    "odd-dtype",
    "odd-fields",
]
KINDS: tuple[Kind, ...] = get_args(Kind)

# A position in a dataset, or the path of a file inside the scanned folder.
Index = int | str


@dataclass(frozen=True, slots=True, kw_only=True)
class FlaggedItem:
    """One item of a finding, and what was seen in it."""

    index: Index
    detail: str
    # As its owner knows it: a file, an id or a key.
    name: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Finding:
    """One kind of trouble in one field. `count` items have it, and `items` lists the first `max_listed` of them."""

    kind: Kind
    field: str
    summary: str
    count: int
    items: tuple[FlaggedItem, ...]

    @property
    def indices(self) -> tuple[Index, ...]:
        return tuple(item.index for item in self.items)


@dataclass(frozen=True, slots=True, kw_only=True)
class ScanResult:
    """What `whynan.scan` returns."""

    source: str
    scanned: int
    # None for a stream that was not read to its end.
    total: int | None
    findings: tuple[Finding, ...] = ()
    # Things worth knowing that are no fault of any item.
    notes: tuple[str, ...] = ()
    # Sentences on numbers that went unread, other than by the caller's choice.
    unread: tuple[str, ...] = ()

    @property
    def is_clean(self) -> bool:
        return not self.findings and not self.unread

    def indices(self, *kinds: str) -> tuple[Index, ...]:
        """The listed items that have a finding of one of `kinds`, or of any kind; sorted, each once."""
        if unknown := set(kinds) - set(KINDS):
            raise ValueError(f"no kind of finding is called {min(unknown)!r}; the kinds are {', '.join(KINDS)}")
        chosen = (finding for finding in self.findings if not kinds or finding.kind in kinds)
        return tuple(sorted({index for finding in chosen for index in finding.indices}))

    def text(self, items_shown: int | None = 5) -> str:
        """The report that the command prints. None shows every listed item."""
        verdict = "no findings" if self.is_clean else plural(len(self.findings), "finding")
        if self.unread:
            verdict = f"some numbers went unread; {verdict}"
        if self.total == self.scanned:
            extent = plural(self.scanned, "item")
        else:
            extent = f"the first {self.scanned:,} " + ("items" if self.total is None else f"of {self.total:,} items")
        lines = [f"{printable(self.source)}: {verdict} in {extent}"]
        for finding in self.findings:
            lines += ["", f"{finding.kind}  {printable(finding.field)}: {printable(finding.summary, 400)}"]
            shown = [(_label(item), printable(item.detail, 400)) for item in finding.items[:items_shown]]
            lines += columns(shown, "  ")
            if finding.count > len(shown):
                lines.append(f"  and {finding.count - len(shown):,} more")
        for label, sentences in (("unread: ", self.unread), ("note: ", self.notes)):
            if sentences:
                lines.append("")
            for sentence in sentences:
                lines += textwrap.wrap(label + printable(sentence, 600), 110, subsequent_indent=" " * len(label))
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.text()


def _label(item: FlaggedItem) -> str:
    return printable(item.index) + (f" ({printable(item.name)})" if item.name else "")
