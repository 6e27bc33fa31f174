"""A report as one HTML page that needs no network and no other file.

Any string may be untrusted. The templates escape every value, and as a second line the content security policy admits
only the page's own style sheet and script, by their hashes.
"""

from __future__ import annotations

import base64
import functools
import hashlib
import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path

import jinja2
from markupsafe import Markup

from whynan.arrays.pattern_map import plane_axes, sample_axes, second_axis
from whynan.incident.store import shown_path
from whynan.records import Pattern, Peak, Reading, Report
from whynan.report import charts, outline, page_text, sharing
from whynan.report.causes import CAUSES
from whynan.report.next_step import leading_patches, next_step
from whynan.report.page_patches import patches_of
from whynan.report.previews import Preview
from whynan.source.patch import Patch
from whynan.support.numbers import plural

_MOST_READINGS = 2000
_SHOWN_PEAKS = 10
_SERIES = {"loss": "Loss", "grad_norm": "Gradient norm", "learning_rate": "Learning rate", "loss_scale": "Loss scale"}


@dataclass(frozen=True, slots=True)
class _Figure:
    title: str
    caption: str
    svg: Markup


def render(
    report: Report, previews: Sequence[Preview] = (), incident: str | None = None, files: Patch | None = None
) -> str:
    """`incident` is how a command names it. With the job's unchanged `files`, fixes come as patches to apply."""
    patches = {} if files is None else patches_of(report, files)
    report = outline.naming_incident(sharing.without_secrets(report), incident)
    style, script = _asset("page.css"), _asset("page.js")
    readings = sorted(report.history[-_MOST_READINGS:], key=lambda reading: reading.step)
    history = [replace(each, step=each.step if each.iteration is None else each.iteration) for each in readings]
    series = {key: title for key, title in _SERIES.items() if any(getattr(at, key) is not None for at in history)}
    template = _environment().get_template("page.html")
    return template.render(
        report=report,
        incident=incident or "INCIDENT",
        sections=_sections(report, bool(previews), bool(series)),
        titles=outline.TITLES,
        previews=previews,
        headline=page_text.capitalised(outline.headline(report)),
        samples=outline.samples(report),
        sample_contents=outline.sample_contents(report),
        sample_names={sample.position: sample.name for sample in report.samples},
        symptom=outline.symptom(report),
        footer=outline.footer(report),
        saved_work=outline.saved_work(report),
        cause=CAUSES.get(outline.root_cause(report)),
        last_cause=CAUSES.get(report.cause),
        fixes=outline.ranked(report.fixes),
        best_fix=next(iter(leading_patches(report)), None),
        candidates=outline.candidates(report),
        patches=patches,
        next_step=next_step(report, incident or "INCIDENT"),
        counts_as_headline=_counts_as_headline(report),
        history=history,
        mark=next(iter(_marks(report).items())),
        series=series,
        curves=[_curve(history, key, title, _marks(report)) for key, title in series.items()],
        maps=_maps(report.pattern) if report.pattern else [],
        peaks=_split_peaks(report.peaks),
        style=Markup(style),
        script=Markup(script),
        policy=(
            f"default-src 'none'; img-src data:; style-src '{_hash(style)}'; script-src '{_hash(script)}'; "
            "base-uri 'none'; form-action 'none'"
        ),
    )


def _sections(report: Report, has_previews: bool, has_curves: bool) -> dict[str, tuple[str, str]]:
    """Those of the outline that have something to show."""
    batch, pattern = report.batch, report.pattern
    contents = {
        "path": report.trail or report.spread,
        "batch": has_previews or (batch and (batch.fields or batch.size is not None)),
        "pattern": pattern and math.prod(pattern.shape) > 1,
        "shares": report.spike and (report.spike.sample_shares or report.spike.module_shares),
        "history": has_curves,
        "resume": outline.saved_work(report),
        "cause": outline.root_cause(report) in CAUSES,
    }
    sections = outline.PAGE_SECTIONS | ({"history": ("Readings", "History")} if len(report.history) == 1 else {})
    # Each other section shows the report's field of the same name.
    return {name: titles for name, titles in sections.items() if contents.get(name, getattr(report, name, None))}


def _split_peaks(peaks: Sequence[Peak]) -> tuple[list[Peak], list[Peak]]:
    """Those nearest their limit, and the rest. Both keep the model's order, which shows where values build up."""
    ranked = sorted(
        range(len(peaks)), key=lambda at: (not (peaks[at].overflowed or peaks[at].failed), -_share_of_limit(peaks[at]))
    )
    return [peaks[at] for at in sorted(ranked[:_SHOWN_PEAKS])], [peaks[at] for at in sorted(ranked[_SHOWN_PEAKS:])]


def _share_of_limit(peak: Peak) -> float:
    return peak.largest / peak.limit if peak.limit > 0 else math.nan


def _counts_as_headline(report: Report) -> bool:
    """Not so where the readings are known only by the calls of all optimizers, and the headline counts otherwise."""
    is_counted = any(reading.iteration is not None for reading in report.history)
    return is_counted or report.iteration in (None, report.step)


def _marks(report: Report) -> dict[str, int]:
    """The steps that the curves point out, the fault's first."""
    name, onset = "fault" if report.spike is None else "spike", report.onset
    if _counts_as_headline(report):
        return {name: outline.headline_step(report)} | ({} if onset is None else {"onset": onset.iteration})
    step = report.step if report.spike is None else report.symptom.step
    return {name: step} | ({} if onset is None else {"onset": onset.step})


def _curve(history: Sequence[Reading], key: str, title: str, marks: dict[str, int]) -> _Figure:
    points = [(reading.step, getattr(reading, key)) for reading in history if getattr(reading, key) is not None]
    finite = [value for _, value in points if math.isfinite(value)]
    scale = charts.scale_for(finite)
    first, last = page_text.compact_number(points[0][1], 3), page_text.compact_number(points[-1][1], 3)
    if len({page_text.compact_number(value, 9) for _, value in points}) == 1:
        words = first if len(points) == 1 else f"{first} throughout"
    else:
        words = f"from {first} to {last}"
    caption = ", ".join(filter(None, (words, scale.name)))
    steps = min(history[0].step, *marks.values()), max(history[-1].step, *marks.values())
    marked = " ".join(f"The {name} is at step {step}." for name, step in marks.items())
    label = f"{title} over steps {points[0][0]} to {points[-1][0]}: {caption}. {marked}"
    return _Figure(title, caption, charts.curve(points, scale, steps, marks, label))


def _maps(pattern: Pattern) -> list[_Figure]:
    shape = pattern.shape
    # Each with the lengths of the axes that it shows, down and across.
    views: list[tuple[charts.Grid, str, str, tuple[int, ...]]] = []
    if len(shape) >= 2 and shape[1] == 1:
        in_a_row = (tuple(share for row in pattern.by_sample for share in row),)
        views.append((in_a_row, "By sample", f"{plural(shape[0], 'sample')} across", (1, shape[0])))
    elif len(shape) >= 2:
        views.append((pattern.by_sample, f"By sample and {second_axis(shape)}", sample_axes(shape), shape[:2]))
    if shape and (len(shape) != 2 or not pattern.by_sample):
        title = "By element" if len(shape) == 1 else "By row and column"
        views.append((pattern.plane, title, plane_axes(shape), (1, *shape)[-2:]))
    return [
        _Figure(title, axes, charts.heat_map(grid, f"Bad elements {title.lower()}: {axes}", lengths))
        for grid, title, axes, lengths in views
        # An even map would show nothing that the words do not.
        if len({share for row in grid for share in row}) > 1
    ]


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: page_text.visible(value) if type(value) is str else value,
    )
    environment.filters.update(
        prose=page_text.prose,
        without_backticks=page_text.without_backticks,
        capitalised=page_text.capitalised,
        underlined=page_text.underlined,
        rows=page_text.rows,
        number=page_text.compact_number,
        percent=page_text.percent,
        plural=plural,
        fix_remark=outline.fix_remark,
        fix_label=outline.fix_label,
        fix_title=outline.fix_title,
        is_library_line=outline.is_library_line,
        module_label=outline.module_label,
        shown_path=lambda path: shown_path(Path(path)),
        command_line=shlex.join,
        shown_place=outline.shown_place,
        peak_bar=charts.peak_bar,
        share_bar=charts.share_bar,
        share_percent=lambda share: f"{max(0.0, share):.0%}",
        share_of_limit=_share_of_limit,
        product=math.prod,
    )
    return environment


def _asset(name: str) -> str:
    return resources.files("whynan.report").joinpath("templates", name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
