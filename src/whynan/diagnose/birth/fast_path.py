"""torch's transformer layers have a fused path for inference. Their ordinary path is the reference for it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import torch

from whynan.replay.locator import ReplayContext
from whynan.replay.reproducer import Reproduction
from whynan.replay.variation import Variation
from whynan.trace.graph import Op

_FUSED = ("transformer_encoder_layer_fwd", "native_multi_head_attention")


class _OrdinaryPath(Variation):
    @contextlib.contextmanager
    def intercepting(self, context: ReplayContext) -> Iterator[None]:
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            yield
        finally:
            torch.backends.mha.set_fastpath_enabled(True)


def is_at_fault(reproduction: Reproduction, birth: Op) -> bool:
    """Whether the same step is finite without the fused operator."""
    if birth.name not in _FUSED or reproduction.reproducer.is_together:
        return False
    again = replace(reproduction.reproducer, variation=_OrdinaryPath()).run()
    return again.symptom is None and not again.errors
