"""Copies of the modules' buffers. Batch norm and `.data` write without bumping a version, so only a copy tells."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from whynan.backend import torch_compat
from whynan.backend.tensors import PendingScalar, all_finite, has_storage, non_finite, read_scalars, squared_norms

COPY_BYTES = 16 << 20
# From this size on, a buffer is copied and checked on each step only once it has been seen to change.
_LARGE_BYTES = 1 << 16
# Until that is known, this much is copied on the chance that it will.
_FIRST_COPY_BYTES = 4 << 20
# A write through `.data` shows only in the values. They are compared after the first steps, and then now and again.
_FIRST_LOOKS, _STEPS_BETWEEN_LOOKS = 2, 256

# A module's table of buffers, and a name in it. The tensor there may be replaced at any time.
BufferKey = tuple[dict[str, Any], str]


class BufferCopy(NamedTuple):
    """Buffers of one device and dtype, and their values laid end to end."""

    keys: list[BufferKey]
    tensors: list[Tensor]
    values: Tensor

    def parts(self) -> list[tuple[BufferKey, Tensor, Tensor]]:
        sizes = [tensor.numel() for tensor in self.tensors]
        if sum(sizes) != self.values.numel():
            return []
        pieces = zip(self.keys, self.tensors, self.values.split(sizes), strict=True)
        return [(key, tensor, piece.view(tensor.shape)) for key, tensor, piece in pieces]


class Poisoned(NamedTuple):
    """A buffer that has gone non-finite, and the elements that have."""

    key: BufferKey
    # The elements that were finite and are not now.
    mask: Tensor


class _LargeBuffer:
    """A buffer that may well be a constant, as a mask or a table of positions is."""

    def __init__(self, key: BufferKey, tensor: Tensor) -> None:
        self.key, self.version, self.has_changed = key, _version(tensor), False
        # The squared norm at first sight, and at the last look. One that began non-finite is not checked by its norm.
        self.first = self.latest = self.norm()

    def norm(self) -> PendingScalar:
        return next(iter(squared_norms([self.key[0][self.key[1]]])), 0.0)

    def notice_change(self, compares_values: bool) -> bool:
        """Whether it has changed for the first time."""
        if self.has_changed:
            return False
        self.has_changed = _version(self.key[0][self.key[1]]) != self.version
        if compares_values and self.latest is not self.first:
            first, latest = read_scalars([[self.first, self.latest]])[0]
            self.has_changed |= repr(first) != repr(latest)
            self.first = self.latest = first
        return self.has_changed


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else torch_compat.version_of(tensor)


class Buffers:
    """The buffers of one root module."""

    def __init__(self, modules: list[torch.nn.Module]) -> None:
        self._keys = [(table, name) for table in map(torch_compat.buffer_table, modules) for name in table]
        self.copies: list[BufferCopy] = []
        # By the id of their key. Those that are not copied are only checked.
        self._large: dict[int, _LargeBuffer] = {}
        self._uncopied: list[_LargeBuffer] = []
        self._looks = 0
        # Some held a harmless non-finite value, so a plain norm no longer says anything.
        self._compare = False
        self._regroup()

    def __bool__(self) -> bool:
        return bool(self._keys)

    def _regroup(self) -> None:
        groups: dict[tuple[torch.device, torch.dtype], list[BufferKey]] = {}
        room, first_room = COPY_BYTES, _FIRST_COPY_BYTES if self._looks <= _FIRST_LOOKS else 0
        present = [(key, key[0].get(key[1])) for key in self._keys]
        usable = [(key, t) for key, t in present if t is not None and has_storage(t) and not t.is_quantized]
        earlier, self._large, self._uncopied = self._large, {}, []
        for key, tensor in sorted(usable, key=lambda pair: pair[1].nbytes):
            is_copied = tensor.nbytes <= room
            if tensor.nbytes >= _LARGE_BYTES or not is_copied:
                large = self._large[id(key)] = earlier.get(id(key)) or _LargeBuffer(key, tensor)
                first_room -= tensor.nbytes
                is_copied &= large.has_changed or first_room >= 0
                self._uncopied += [] if is_copied else [large]
            if is_copied:
                room -= tensor.nbytes
                groups.setdefault((tensor.device, tensor.dtype), []).append(key)
        self._groups = list(groups.values())
        self._seen = [tensor for _, tensor in present]

    def snapshot(self) -> list[BufferCopy]:
        """Copy the buffers as they are now. The copies serve the next check, and undo the next step."""
        if any(table.get(name) is not seen for (table, name), seen in zip(self._keys, self._seen, strict=True)):
            for key, seen in zip(self._keys, self._seen, strict=True):
                if key[0].get(key[1]) is not seen and id(key) in self._large:
                    self._large[id(key)].has_changed = True
            self._regroup()
        elif self._large:
            is_settled = self._looks == _FIRST_LOOKS + 1
            compares = self._looks >= _FIRST_LOOKS and (is_settled or self._looks % _STEPS_BETWEEN_LOOKS == 0)
            if [large for large in self._large.values() if large.notice_change(compares)] or is_settled:
                self._regroup()
        copies = []
        for keys in self._groups:
            tensors = [table[name] for table, name in keys]
            values = torch_compat.flatten_dense(tensors).detach()
            copies.append(BufferCopy(keys, tensors, values.clone() if len(tensors) == 1 else values))
        return copies

    def pending_norms(self, now: list[BufferCopy], is_thorough: bool) -> list[PendingScalar]:
        """Non-finite if `poisoned` may find something."""
        figures: list[PendingScalar] = []
        if self._compare and [copy.values.shape for copy in now] == [copy.values.shape for copy in self.copies]:
            for old, new in zip(self.copies, now, strict=True):
                if new.values.is_floating_point():
                    fresh = torch.where(old.values.isfinite(), new.values, 0)
                    figures += squared_norms([fresh])
        else:
            figures += squared_norms([copy.values for copy in now])
        self._looks += 1
        is_due = is_thorough or self._looks <= _FIRST_LOOKS or self._looks % _STEPS_BETWEEN_LOOKS == 0
        for large in self._large.values() if is_due else (each for each in self._uncopied if each.has_changed):
            if type(large.first) is not float or all_finite([large.first]):
                large.latest = large.norm()
                figures += [large.latest] if large in self._uncopied else []
        return figures

    def poisoned(self) -> list[Poisoned]:
        self._compare = True
        found = []
        for copy in self.copies:
            for key, _, before in copy.parts():
                now = key[0].get(key[1])
                if now is None or not has_storage(now):
                    continue
                was_bad = non_finite(before).to(now.device)
                found.append(Poisoned(key, non_finite(now) & ~_fitted(was_bad, now)))
        copied = {id(key) for copy in self.copies for key in copy.keys}
        for large in (large for large in self._large.values() if id(large.key) not in copied):
            key, large.first = large.key, float(large.first)
            if all_finite([large.first]) and key[0].get(key[1]) is not None:
                found.append(Poisoned(key, non_finite(key[0][key[1]])))
                if found[-1].mask.any():
                    large.first = float("nan")
        return [entry for entry in found if entry.mask.any()]


def _fitted(was_bad: Tensor, now: Tensor) -> Tensor:
    """A buffer that changed shape counts as having been bad everywhere, or nowhere."""
    return was_bad if was_bad.shape == now.shape else was_bad.any()
