"""Where a value comes into torch from NumPy or from Python, the trail goes on by reading the source."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from whynan.diagnose.facts import Sighting
from whynan.source import computations, syntax
from whynan.source.settings.project import Project
from whynan.source.user_file import script_at
from whynan.support.sites import Site

_LINES = 3
KINDS = ("assigns", "can write", "returns value")


def all_behind(site: Site | None) -> Iterator[Sighting]:
    """The lines that compute what the expression at `site` reads, nearest first, with the settings that chose them."""
    script = script_at(site)
    node = None if script is None else syntax.value_at(script.site)
    if script is None or node is None:
        return
    for step in computations.behind(Project([site]), script, syntax.dataset_given_to(node) or node):
        line = syntax.site_in_file(step.script.site, step.node)
        if line is not None:
            yield Sighting(step.kind, line, "origin", step.name)
            yield from (Sighting("chosen", line, "setting", setting=setting) for setting in step.chosen_by)


def behind(site: Site | None) -> Iterator[Sighting]:
    return nearest(all_behind(site))


def nearest(sightings: Iterable[Sighting]) -> Iterator[Sighting]:
    """The first few. Further back, the source no longer tells which operand matters."""
    lines = 0
    for sighting in sightings:
        lines += sighting.kind != "chosen"
        if lines > _LINES:
            return
        yield sighting
