"""While a CUDA graph is captured nothing may be read, and no output may be held."""

from __future__ import annotations

from threading import get_ident
from typing import Any

import torch

from whynan.backend import free_memory
from whynan.backend.patches import Patches
from whynan.watcher.state import Watcher
from whynan.watcher.wrap import noting_hook


def install(watcher: Watcher, patches: Patches) -> None:
    def beginning(original: Any) -> Any:
        def capture_begin(*args: Any, **kwargs: Any) -> Any:
            if watcher.listener.listening == get_ident():
                watcher.listener.begin_graph_capture()
            return original(*args, **kwargs)

        return capture_begin

    def ended(*_: Any) -> None:
        watcher.listener.end_graph_capture()
        free_memory.note_graph_capture()

    patches.wrap(torch.cuda.CUDAGraph, "capture_begin", beginning)
    patches.wrap(torch.cuda.CUDAGraph, "capture_end", lambda original: noting_hook(watcher, original, ended))
