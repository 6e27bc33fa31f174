"""Time and memory from a fault to the verdict, on GPT-2."""

from __future__ import annotations

from typing import Any

from processes import PLAIN, WATCHED, command, is_installed, reading_of
from results import NOT_INSTALLED, Options, Result


def plain_and_diagnosed(
    model: str, depth: int, length: int, healthy_steps: int, manner: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    arguments = "diagnosis_worker.py", model, depth, length, healthy_steps
    return (
        reading_of(command(PLAIN, *arguments, "plain")),
        reading_of(command((*WATCHED, "--fix-seconds", "0"), *arguments, manner)),
    )


def verdict(reading: dict[str, Any]) -> str:
    return "wrong: " + "; ".join(reading["mistakes"]) if reading["mistakes"] else "right"


def measure(options: Options) -> Result:
    if not is_installed("transformers"):
        return Result(f"Transformers is {NOT_INSTALLED}.")
    depth, length = (2, 16) if options.quick else (12, 128)
    plain, own = plain_and_diagnosed("gpt2", depth, length, 3, "cold")
    rows = [
        ["", "Plain step", "Fault to verdict", "Ratio"],
        *(
            [title, form.format(plain[key]), form.format(own[key]), f"{own[key] / plain[key]:.2f}x"]
            for title, key, form in (("CPU time", "seconds", "{:.1f} s"), ("Peak memory", "peak", "{:.0f} MiB"))
        ),
    ]
    method = (
        f"GPT-2 with {plain['parameters'] / 1e6:.0f}M random parameters, AdamW, 4 sequences of {length} tokens. On "
        f"the fourth step a masked mean in block {depth // 2} is 0 / 0 for one sample. The clock runs from the start "
        "of that step until the verdict is printed, before tensors are stored or fixes tried. Memory is the "
        f"process's resident peak.\n\nThe verdict (line, module, cause, step and sample) is {verdict(own)}."
    )
    return Result(method, rows, {"plain": plain, "whynan": own})
