"""Format numbers, counts and sizes for a sentence."""

from __future__ import annotations

import math


def number(value: float) -> str:
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "inf" if value > 0 else "-inf"
    if 1000 <= abs(value) < 1e7:
        return f"{value:,.0f}"
    text = f"{value + 0.0:.4g}"  # Adding zero turns -0 into 0.
    # Enough digits to show that a value is not quite 1.
    return f"{value:.9g}" if text.lstrip("-") == "1" and abs(value) != 1 else text


def roughly(value: float) -> str:
    return number(float(f"{value:.2g}"))


def places(count: int, total: int) -> str:
    return "" if total == 1 else f" in {count:,} of {total:,} places"


def dtype_name(dtype: object) -> str:
    """Such as "float16". Layouts and memory formats are named the same way."""
    return str(dtype).removeprefix("torch.")


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"


def describe_size(count: int) -> str:
    for unit, name in ((1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")):
        if count >= unit:
            return f"{count / unit:.1f}".removesuffix(".0") + f" {name}"
    return f"{count} bytes"
