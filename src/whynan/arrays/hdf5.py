"""Read every dataset of an HDF5 file once, also those that it reaches only through links."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from whynan.arrays.leaves import Leaf, arrays_in
from whynan.arrays.tensor_values import measure
from whynan.arrays.unreadable import cause_of

# These attributes say which value marks a gap, and that is often NaN.
_GAP_MARKERS = ("_FillValue", "missing_value")


def read_hdf5(path: Path) -> Iterator[Leaf]:
    import h5py

    with h5py.File(path) as file:
        visited = set()
        # Groups, and names in them. Links wait at the back, so that a dataset goes by its own name if it has one.
        pending = deque([("", file, "/")])
        while pending:
            name, parent, key = pending.popleft()
            try:
                node = parent[key]
            except (KeyError, OSError, RuntimeError) as error:
                yield Leaf((name,), problem=_why_not_opened(parent.get(key, getlink=True), error))
                continue
            if node.id in visited:
                continue
            visited.add(node.id)
            yield from _bad_attributes(name, node)
            if isinstance(node, h5py.Dataset):
                yield from _read_dataset(name, node)
            elif isinstance(node, h5py.Group):
                for child in reversed(list(node)):
                    is_own = isinstance(node.get(child, getlink=True), h5py.HardLink)
                    add = pending.appendleft if is_own else pending.append
                    add((f"{name}/{child}" if name else child, node, child))


def _why_not_opened(link: Any, error: Exception) -> str:
    if not hasattr(link, "path"):
        return f"cannot be opened: {cause_of(error)}"
    place = f"{link.path} in {link.filename}" if hasattr(link, "filename") else link.path
    return f"is a link to {place}, which cannot be opened"


def _read_dataset(name: str, dataset: Any) -> Iterator[Leaf]:
    import h5py

    if dataset.shape is None:
        return
    if h5py.check_string_dtype(dataset.dtype) or h5py.check_ref_dtype(dataset.dtype):
        yield Leaf((name,), problem="holds text or references, not numbers", may_hold_numbers=False)
    elif missing := _missing_source(dataset):
        yield Leaf((name,), problem=f"takes its values from {missing}, which does not exist")
    elif dataset.dtype.kind in "biuf" and dataset.ndim:
        yield Leaf((name,), dataset)  # It is read later, a block at a time.
    else:
        try:
            values = dataset[()]
        except (OSError, TypeError, MemoryError) as error:
            yield Leaf((name,), problem=f"cannot be read: {cause_of(error)}")
        else:
            yield from arrays_in(values, (name,))


def _missing_source(dataset: Any) -> str | None:
    """A virtual dataset gives its fill value, and no error, in place of a file that is gone."""
    folder = Path(dataset.file.filename).parent
    names = [source.file_name for source in dataset.virtual_sources()] if dataset.is_virtual else []
    # HDF5 looks beside the file and in the working folder.
    places = {name: (folder / name, folder / Path(name).name, Path(name)) for name in names}
    return next((name for name in names if not any(place.exists() for place in places[name])), None)


def _bad_attributes(name: str, node: Any) -> Iterator[Leaf]:
    """Attributes are mostly dates and settings, which are no fields to compare. One counts when it has gone bad."""
    for key in node.attrs:
        keys = (f"{name}@{key}",)
        try:
            found = [] if key in _GAP_MARKERS else list(arrays_in(node.attrs[key], keys))
        except (OSError, TypeError) as error:
            yield Leaf(keys, problem=f"cannot be read: {cause_of(error)}")
        else:
            yield from (leaf for leaf in found if leaf.values is not None and measure(leaf.values).non_finite)
