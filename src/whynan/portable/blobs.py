"""tape.safetensors: named runs of raw bytes."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch

# Annotated in some releases of safetensors and not in others.
_deserialize: Callable[[bytes], list[tuple[str, dict[str, Any]]]] = safetensors.deserialize


def save(path: Path, blobs: Mapping[str, torch.Tensor]) -> None:
    """Stream flat uint8 tensors to `path`.

    The library's writers either copy everything first, just when memory is short, or report a full disk as an error
    of their own rather than OSError. For flat bytes the format is only a length, a JSON header and the data.
    """
    header, position = {}, 0
    for name, blob in blobs.items():
        header[name] = {"dtype": "U8", "shape": [len(blob)], "data_offsets": [position, position + len(blob)]}
        position += len(blob)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for blob in blobs.values():
            file.write(blob.cpu().contiguous().numpy().data)


def load(data: bytes) -> dict[str, torch.Tensor]:
    try:
        entries = _deserialize(data)
    except safetensors.SafetensorError as error:
        raise ValueError(str(error)) from None
    empty = torch.empty(0, dtype=torch.uint8)
    return {
        name: torch.frombuffer(entry["data"], dtype=torch.uint8) if entry["data"] else empty for name, entry in entries
    }
