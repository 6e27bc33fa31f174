"""Where the user chose a value that has a part in the fault: a flag, a configuration file, a default or a constant."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Iterable, Iterator

from whynan.diagnose.diagnosis import Diagnosis
from whynan.diagnose.facts import Onset, Sighting
from whynan.diagnose.upstream import by_source
from whynan.source import syntax
from whynan.source.settings.project import Project
from whynan.source.settings.setting import Scalar, Setting
from whynan.source.user_file import script_at
from whynan.support.sites import Site
from whynan.trace.graph import Op

# A line that reads more settings than this points at none of them.
_MOST = 2
_HALF_WORDS = ("float16", "torch.float16", "fp16", "half", "16-mixed", "16-true", 16)
_OF_PRECISION = ("autocast", "framework's autocast", "framework's scaler", "cast")
# Their arguments are only a shape.
_WITHOUT_NUMBERS = ("zeros", "ones", "empty", "eye", "rand", "randn", "randint", "randperm", "arange")
_NUMBER_PARAMETERS = ("other", "exponent", "value", "min", "max", "eps", "p")
Fits = Callable[[Scalar], bool]


def behind(diagnosis: Diagnosis, sightings: Iterable[Sighting]) -> Iterator[Sighting]:
    """`sightings` are the lines of the trail, nearest first."""
    sightings, birth = list(sightings), diagnosis.blame.birth
    project = Project([diagnosis.blame.where.site, *(sighting.site for sighting in sightings)])
    found = [] if diagnosis.onset is None else list(_of_onset(project, diagnosis.onset))
    if birth is not None and diagnosis.blame.guilty is None and diagnosis.cause != "divergence":
        found += _given_to(project, birth.point.op)
    for sighting in sightings:
        if sighting.kind in _OF_PRECISION:
            found += _read_at(project, sighting.site, lambda value: value in _HALF_WORDS)
        elif sighting.kind == "argument" and sighting.number is not None:
            found += _read_at(project, sighting.site, _near([sighting.number]))
        elif sighting.hop is not None and sighting.hop.is_origin and diagnosis.onset is None:
            found += _given_to(project, sighting.hop.op)
    if not (diagnosis.onset or diagnosis.culprits or any(sighting.setting for sighting in sightings)):
        making = _of_making(project, sightings)
        # A setting that was matched by its value outweighs those that a line merely reads.
        found = [each for each in making if not found or any(each.setting == other.setting for other in found)] + found
    yield from list({sighting.setting: sighting for sighting in reversed(found)}.values())[::-1][:_MOST]


def _of_making(project: Project, sightings: list[Sighting]) -> list[Sighting]:
    """Of the line at which the value starts: it is made there from plain numbers, or it comes from outside torch."""
    hops = [sighting.hop for sighting in sightings if sighting.hop is not None]
    numbers = [sighting.number for sighting in sightings if sighting.number is not None]
    numbers += [hop.number for hop in hops[-1:] if hop.sought != "shape"]
    lines = [sighting.site for sighting in sightings if sighting.kind in by_source.KINDS]
    if hops and not hops[-1].op.inputs[hops[-1].op.name == "fill" :] and hops[-1].op.name not in _WITHOUT_NUMBERS:
        lines.insert(0, hops[-1].op.where.site)
    for fits in (_near(numbers), lambda value: type(value) in (int, float)):
        read = [sighting for line in lines for sighting in _read_at(project, line, fits)]
        distinct = list({sighting.setting: sighting for sighting in reversed(read)}.values())
        if 0 < len(distinct) <= _MOST:
            return [sighting._replace(kind="starts from") for sighting in reversed(distinct)]
    return []


def _given_to(project: Project, op: Op) -> list[Sighting]:
    """The settings that are the very numbers which the operator was given."""
    numbers = [given for name, given in op.named.items() if name in _NUMBER_PARAMETERS and type(given) in (int, float)]
    return _read_at(project, op.where.site, _near(numbers)) if numbers and op.where.node is None else []


def _of_onset(project: Project, onset: Onset) -> Iterator[Sighting]:
    if onset.kind == "schedule" and onset.rate is not None:
        yield from _read_at(project, onset.site, _near([onset.factor, onset.rate]))
    elif onset.is_from_write:
        yield from _read_at(project, onset.site, lambda value: type(value) in (int, float))
    elif onset.kind == "rate" and onset.rate is not None:
        rates = _near([onset.rate, *(group.get("initial_lr", math.nan) for group in onset.optimizer.param_groups)])
        read = _read_at(project, onset.site, rates)
        # A trainer may build the optimizer, out of sight.
        called = [setting for key in ("lr", "learning_rate") for setting in project.settings_called(key, rates)]
        yield from read or (_chosen(None, setting) for setting in called[:1])


def _read_at(project: Project, site: Site | None, fits: Fits) -> list[Sighting]:
    script = script_at(site)
    node = None if script is None else syntax.value_at(script.site)
    if script is None or node is None:
        return []
    # The first argument of a scheduler leads to all the optimizer's settings.
    is_scheduler = isinstance(node, ast.Call) and bool(node.args) and "optim" in ast.unparse(node.args[0])
    parts = (
        [*node.args[1:], *(each.value for each in node.keywords)]
        if isinstance(node, ast.Call) and is_scheduler
        else [node]
    )
    settings = (setting for part in parts for setting in project.settings_behind(script, part, fits))
    return [_chosen(site, setting) for setting in dict.fromkeys(settings) if setting.key]


def _chosen(reader: Site | None, setting: Setting) -> Sighting:
    return Sighting("chosen", reader, "setting", setting=setting)


def _near(numbers: Iterable[float]) -> Fits:
    """Up to the rounding of float32, whose smallest numbers have hardly any digits."""
    wanted = [float(number) for number in numbers]

    def fits(value: Scalar) -> bool:
        if not isinstance(value, int | float) or isinstance(value, bool):
            return False
        return any(math.isclose(value, number, rel_tol=1e-5, abs_tol=1e-45) for number in wanted)

    return fits
