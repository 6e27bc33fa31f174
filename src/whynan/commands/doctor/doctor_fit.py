"""Whether the NVIDIA driver, the CUDA that torch was built with, and the card fit together."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Version = tuple[int, int]


@dataclass(frozen=True, slots=True)
class Fit:
    """One finding about how the driver, CUDA and the card fit together."""

    status: Literal["ok", "note", "problem"]
    text: str


def judge_fit(environment: Mapping[str, str]) -> list[Fit]:
    """A function of the facts from `environment.collect()` alone, so it can judge another machine too."""
    build, driver = _version(environment.get("cuda")), _version(environment.get("driver_cuda"))
    if "rocm" in environment:
        return [Fit("note", "This is a ROCm build of torch; its fit with the driver and the card is not judged.")]
    if build is None:
        if driver is not None:
            return [Fit("note", "An NVIDIA driver is installed, but this build of torch has no CUDA to use it with.")]
        return [Fit("ok", "This build of torch has no CUDA, and no NVIDIA driver was found.")]
    if driver is None:
        return [Fit("note", f"torch was built with CUDA {_text(build)}, but no NVIDIA driver was found.")]
    return [_driver_fit(build, driver), _card_fit(environment, build, driver)]


def _driver_fit(build: Version, driver: Version) -> Fit:
    facts = f"The driver supports CUDA up to {_text(driver)}, and torch was built with {_text(build)}"
    if driver >= build:
        return Fit("ok", f"{facts}.")
    # From CUDA 11 on, compiled code runs on any driver of the same major version.
    if driver[0] == build[0] >= 11:
        return Fit("note", f"{facts}. Compiled kernels run, but this driver cannot compile the build's PTX.")
    return Fit("problem", f"{facts}. Update the driver, or install a build of torch for an older CUDA.")


def _card_fit(environment: Mapping[str, str], build: Version, driver: Version) -> Fit:
    card = _version(environment.get("device_capability"))
    built_for = environment.get("built_for", "")
    targets = [
        (kind, (int(major), int(minor)), suffix)
        for kind, major, minor, suffix in re.findall(r"(sm|compute)_(\d+)(\d)([a-z]?)", built_for)
    ]
    if card is None:
        return Fit("note", "No card was in use, so none was judged.")
    facts = f"{environment.get('device', 'The card')} has compute capability {_text(card)}"
    if not targets:
        return Fit("note", f"{facts}; the build does not say which cards it is for.")
    kinds = {kind for kind, target, suffix in targets if _runs_on(card, kind, target, suffix)}
    if "sm" in kinds:
        return Fit("ok", f"{facts}, and the build has kernels for it.")
    if kinds and driver >= build:
        return Fit("note", f"{facts}. The build has no kernels for it, so the driver compiles them on first use.")
    if kinds:
        return Fit("problem", f"{facts}. The build has only PTX for it, which this driver is too old to compile.")
    return Fit("problem", f"{facts}, but the build is for {built_for}. Install a build of torch that covers the card.")


def _runs_on(card: Version, kind: str, target: Version, suffix: str) -> bool:
    """Machine code runs on later cards of its own generation, PTX on any later card, and an `a` target on one only."""
    if suffix == "a":
        return card == target
    return card >= target and (card[0] == target[0] or (kind == "compute" and not suffix))


def _version(text: str | None) -> Version | None:
    found = re.match(r"(\d{1,4})\.(\d{1,4})", text or "")
    return (int(found[1]), int(found[2])) if found else None


def _text(version: Version) -> str:
    return f"{version[0]}.{version[1]}"
