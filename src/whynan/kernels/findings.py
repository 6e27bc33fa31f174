"""What `check_kernel` returns, with the words for a memory fault, which the report uses too."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

from whynan.arrays import pattern_map
from whynan.kernels.blocks import Side
from whynan.kernels.judgement import Buffer, FaultKind, MemoryFault
from whynan.records import Pattern

_PLACES = {Side.BEFORE: "before the start of", Side.AFTER: "past the end of", Side.BETWEEN: "between the elements of"}


@dataclass(frozen=True, slots=True, kw_only=True)
class KernelFinding:
    """One thing that is wrong with a kernel."""

    kind: FaultKind | Literal["unstable", "mismatch"]
    # A sentence whose subject is the kernel: "reads past the end of operand 0, up to 24 bytes (6 elements)".
    text: str
    # "operand 0", "result 1", or one of the kernel's own allocations.
    buffer: str = ""
    # "before", "after" or "between", for a read or a write.
    side: str | None = None
    # How far out of bounds the farthest access reaches.
    distance_bytes: int | None = None
    # That distance in elements, or how many elements are affected.
    elements: int | None = None
    # Where each result changes with what the stray memory holds.
    spoiled: tuple[Pattern, ...] = field(default=(), repr=False)

    def __str__(self) -> str:
        return "\n".join((f"The kernel {self.text}.", *(line for each in self.spoiled for line in _drawn(each))))


@dataclass(frozen=True, slots=True, kw_only=True)
class KernelCheck:
    """The result of `check_kernel`. It is true when nothing was found."""

    findings: tuple[KernelFinding, ...] = ()
    # How often the kernel was called.
    runs: int = 0

    @property
    def ok(self) -> bool:
        return not self.findings

    @property
    def memory_faults(self) -> tuple[str, ...]:
        return tuple(finding.text for finding in self.findings if finding.kind in get_args(FaultKind))

    def __bool__(self) -> bool:
        # Otherwise `assert check_kernel(...)` could never fail.
        return self.ok

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings)) or f"No fault in {self.runs} runs."


def finding_of(fault: MemoryFault) -> KernelFinding:
    return KernelFinding(
        kind=fault.kind,
        text=fault_text(fault, {}),
        buffer=buffer_name(fault.buffer, {}),
        side=None if fault.side is Side.INSIDE else fault.side.value,
        distance_bytes=fault.distance_bytes,
        elements=fault.elements,
        spoiled=tuple(replace(pattern, tensor=buffer_name(buffer, {})) for buffer, pattern in fault.spoiled),
    )


def _drawn(spoiled: Pattern) -> Iterator[str]:
    count, shape = _count(spoiled.bad, "element"), list(spoiled.shape)
    yield f"  That spoils {count} of {spoiled.tensor}, of shape {shape}: {spoiled.words}."
    yield from (f"    {line}" for line in pattern_map.draw(spoiled, ascii_only=True))


def fault_text(fault: MemoryFault, operand_names: Mapping[int, str]) -> str:
    name = buffer_name(fault.buffer, operand_names)
    if fault.kind == "uninitialised":
        return f"reads {name} before writing it"
    if fault.kind == "unwritten":
        share = f"{fault.elements} of the {_count(fault.total, 'element')}"
        return f"never writes {share} of {name}, the first at {list(fault.first)}"
    access = f"{fault.kind}s {_PLACES[fault.side]} {name}"
    if fault.elements is None or fault.distance_bytes is None:
        extent = "which is not contiguous"
    else:
        bound = "at least" if fault.leaves_zone else "up to"
        extent = f"{bound} {_count(fault.distance_bytes, 'byte')} ({_count(fault.elements, 'element')})"
    return f"{access}, {extent}" + (", without changing the number there, as `+= 0` does" if fault.keeps_value else "")


def buffer_name(buffer: Buffer, operand_names: Mapping[int, str]) -> str:
    if buffer.role == "scratch":
        return f"its own buffer of shape {list(buffer.keys)}"
    position, *inner = buffer.keys
    name = operand_names.get(position) if buffer.role == "operand" else None
    return (name or f"{buffer.role} {position}") + "".join(f"[{key!r}]" for key in inner)


def _count(number: int, unit: str) -> str:
    return f"{number} {unit}{'' if number == 1 else 's'}"
