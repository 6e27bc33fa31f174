"""What `check_kernel` found."""

from __future__ import annotations

from dataclasses import dataclass

MEMORY_KINDS = ("read", "write", "unwritten", "uninitialised")


@dataclass(frozen=True, slots=True, kw_only=True)
class Finding:
    # One of MEMORY_KINDS, "unstable" or "mismatch".
    kind: str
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


@dataclass(frozen=True, slots=True, kw_only=True)
class KernelCheck:
    findings: tuple[Finding, ...] = ()
    # How often the kernel was called.
    runs: int = 0

    @property
    def ok(self) -> bool:
        return not self.findings

    @property
    def memory_faults(self) -> tuple[str, ...]:
        return tuple(finding.text for finding in self.findings if finding.kind in MEMORY_KINDS)

    def __bool__(self) -> bool:
        # Otherwise `assert check_kernel(...)` could never fail.
        return self.ok

    def __str__(self) -> str:
        return "\n".join(f"The kernel {item.text}." for item in self.findings) or f"No fault in {self.runs} runs."
