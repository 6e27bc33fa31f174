"""How a diagnosis grows with the number of operators, and with the size of the tensors."""

from __future__ import annotations

from diagnosis import plain_and_diagnosed, verdict
from results import Options, Result


def measure(options: Options) -> Result:
    depth, length = (4, 16) if options.quick else (40, 128)
    sizes = {"base": (depth, length), "10x operators": (10 * depth, length), "10x tensor size": (depth, 10 * length)}
    pairs = {name: plain_and_diagnosed("stack", *size, 3, "warm") for name, size in sizes.items()}
    base = pairs["base"][1]
    rows = [["Model", "Plain step", "Fault to verdict", "Plain memory", "Diagnosis memory", "Verdict"]]
    for name, (plain, own) in pairs.items():
        memory = own["peak"] - own["floor"]
        rows.append(
            [
                name,
                f"{plain['seconds']:.3f} s",
                f"{own['seconds']:.2f} s ({own['seconds'] / base['seconds']:.1f}x)",
                f"{plain['peak'] - plain['floor']:.0f} MiB",
                f"{memory:.0f} MiB ({memory / (base['peak'] - base['floor']):.1f}x)",
                verdict(own),
            ]
        )
    method = (
        f"The base is {depth} residual blocks on a [4, {length}, 128] tensor, with a 0 / 0 in the middle block. CPU "
        "time. Memory is the resident peak above what the imports take, and the diagnosis code is loaded beforehand, "
        "so that fixed costs do not hide the growth. Linear growth is 10x."
    )
    return Result(method, rows, {name: {"plain": plain, "whynan": own} for name, (plain, own) in pairs.items()})
