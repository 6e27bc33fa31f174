"""A sample as its owner knows it: its text, its string fields, its files, and what is odd about its numbers."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy
from torch import Tensor

from whynan.backend.tensors import has_storage, storage_of
from whynan.capture.batches import string_columns
from whynan.diagnose.diagnosis import Diagnosis
from whynan.diagnose.facts import Oddity
from whynan.diagnose.samples import attribution, batch_fields, datasets
from whynan.records import Sample
from whynan.replay.refetch import Refetched
from whynan.source import item_names, syntax
from whynan.trace.elements import number_at

_DESCRIBED, _FIELDS, _FILES, _CHARACTERS = 6, 6, 4, 200
_NO_TOKENS = ("position_ids", "token_type_ids")


def records(diagnosis: Diagnosis, fetched: Refetched | None) -> tuple[Sample, ...]:
    if diagnosis.culprits is None:
        return ()
    found = list(attribution.as_records(diagnosis.trace, diagnosis.culprits))
    if diagnosis.culprits.is_by_position:
        return tuple(found)
    seed, size = diagnosis.culprits.batch
    fields, tokenizer = batch_fields.at_birth(diagnosis)[1], _tokenizer()
    batch = _batch_around(diagnosis) if not seed.from_loader else {}
    for number, sample in enumerate(found[:_DESCRIBED]):
        position, item, files = sample.position, None, tuple[str, ...]()
        row = {name: tensor[position] for name, tensor in fields if tensor.dim() and len(tensor) == size}
        if fetched is not None and seed.from_loader and len(fetched.items) == size:
            item, files = fetched.items[position], tuple(dict.fromkeys(fetched.files.get(position, ())))[:_FILES]
        if seed.from_loader and sample.dataset_index is None:
            sample = replace(sample, dataset_index=datasets.row_holding(seed.group, list(row.values())))
        keys = (diagnosis.culprits.reordered_keys or seed.group.indices) if seed.from_loader else None
        key = keys[position] if isinstance(keys, list | tuple) and len(keys) == size else None
        strings = seed.group.strings if seed.from_loader else string_columns(batch)
        row_with_strings = row | {name: column[position] for name, column in strings.items() if len(column) == size}
        texts = dict(_texts(row_with_strings if item is None else item, "", tokenizer))
        dataset = seed.group.loader.dataset() if seed.from_loader else None
        named = {name.removeprefix('batch["').removesuffix('"]'): part for name, part in row_with_strings.items()}
        named |= {name: part[position] for name, part in batch.items() if name not in named and _has_rows(part, size)}
        found[number] = replace(
            sample,
            name=item_names.name_of(dataset, key, named if item is None else item, files)
            or _in_tuple(strings, position),
            index_in_split=key if type(key) is int and key != sample.dataset_index else None,
            fields={name: text[:_CHARACTERS] for name, text in list(texts.items())[:_FIELDS]},
            files=files,
            # The chain follows one element, which is the first sample's.
            token=None if number else _token(diagnosis, tokenizer),
        )
    return tuple(found)


def _batch_around(diagnosis: Diagnosis) -> dict[str, Any]:
    """With no loader: the dict that holds both a tensor which the step read and the names of its rows."""
    trace, seeds = diagnosis.trace, diagnosis.trace.seeds
    assert diagnosis.culprits is not None
    inputs = [seed.value for seed in seeds if seed.shares_batch_with(diagnosis.culprits.batch.seed)]
    storages = {id(value.memory.storage()) for value in trace.upstream_of(inputs) if value.memory.held is not None}
    known = diagnosis.capture.known_tensors
    alive = {key: tensor for key, (reference, _, _) in known.items() if (tensor := reference()) is not None}
    # Of a small tensor whose memory is NumPy's, the step read a copy.
    copied = diagnosis.capture.alarm.tape.foreign
    tensors = [tensor for key, tensor in alive.items() if id(storage_of(tensor)) in storages or key in copied]
    tables = (
        [each for each in gc.get_referrers(*tensors) if type(each) is dict and "__name__" not in each]
        if tensors
        else []
    )
    size = diagnosis.culprits.batch.size
    named = [
        table for table in tables if any(item_names.is_naming(key) and _has_rows(table[key], size) for key in table)
    ]
    return named[0] if len(named) == 1 else {}


def _has_rows(column: Any, size: int) -> bool:
    is_column = isinstance(column, list | tuple) or (isinstance(column, Tensor | numpy.ndarray) and column.ndim == 1)
    return is_column and len(column) == size


def _in_tuple(columns: Mapping[str, Sequence[str]], position: int) -> str | None:
    """A batch that is a tuple has no names for its columns."""
    plain = [column for name, column in columns.items() if name.startswith("item[") and position < len(column)]
    return item_names.in_fields(tuple(column[position] for column in plain))


def _texts(value: Any, name: str, tokenizer: Any, depth: int = 0) -> Iterator[tuple[str, str]]:
    """Its strings, its named integers, and the decoding of its token ids."""
    if isinstance(value, str | os.PathLike) or (type(value) is int and name.isidentifier()):
        yield name or "item", str(value)
    elif name.rstrip('"]').endswith("_ids") and not any(word in name for word in _NO_TOKENS):
        ids = value.tolist() if hasattr(value, "tolist") else value
        if (
            tokenizer is not None
            and isinstance(ids, list)
            and all(type(i) is int and 0 <= i < len(tokenizer) for i in ids)
        ):
            yield name, tokenizer.decode([i for i in ids[:_CHARACTERS] if i != tokenizer.pad_token_id])
    elif depth < 2:
        parts = value._asdict() if hasattr(value, "_asdict") else value
        if isinstance(parts, Mapping):
            named = [(f"{name}.{key}" if name else str(key), part) for key, part in parts.items()]
        else:
            named = [(f"{name or 'item'}[{at}]", part) for at, part in enumerate(parts)] if type(parts) is tuple else []
        for part_name, part in named:
            yield from _texts(part, part_name, tokenizer, depth + 1)


def _tokenizer() -> Any:
    """The script's tokenizer from Transformers, if it has only one vocabulary."""
    base = getattr(sys.modules.get("transformers.tokenization_utils_base"), "PreTrainedTokenizerBase", None)
    found = [] if base is None else [each for each in gc.get_objects() if base in type(each).__mro__]
    return found[0] if len({(len(each), each.name_or_path) for each in found}) == 1 else None


def _token(diagnosis: Diagnosis, tokenizer: Any) -> str | None:
    """The row of an embedding that was bad."""
    lookup = attribution.lookup_in(diagnosis)
    if lookup is None:
        return None
    table, indices = diagnosis.trace.load(lookup.op).inputs[:2]
    row = int(number_at(indices, lookup.element[:-1]))
    is_token = tokenizer is not None and row < len(tokenizer) <= table.size[0]
    return f'{row} ("{tokenizer.convert_ids_to_tokens(row)}")' if is_token else str(row)


def oddity(diagnosis: Diagnosis, fetched: Refetched | None) -> Oddity | None:
    """A field in which each culprit is constant or non-finite, and no other sample of the batch is."""
    if diagnosis.culprits is None or diagnosis.cause == "kernel":
        return None
    (_, size), positions, is_by_position, _ = diagnosis.culprits
    if is_by_position or len(positions) == size > 1:
        return None
    for name, tensor in batch_fields.at_birth(diagnosis)[1]:
        if not (has_storage(tensor) and tensor.dim() and len(tensor) == size and tensor.numel()) or tensor.is_complex():
            continue
        rows = tensor.detach().as_subclass(Tensor).reshape(size, -1).float()
        tests = {"non-finite": ~rows.isfinite().all(1), "zeros": (rows == 0).all(1)}
        if rows.shape[1] > 1 and len(positions) < size:
            tests["constant"] = (rows == rows[:, :1]).all(1)
        for kind, is_so in tests.items():
            if is_so.nonzero().flatten().tolist() == positions and (
                kind == "non-finite" or rows.shape[1] > 1 or size > 2
            ):
                first = rows[positions[0]]
                bad = first[~first.isfinite()]
                number = float((bad if bad.numel() else first)[0])
                return Oddity(kind, field_name(name, fetched), positions[0], number, bad.numel(), first.numel())  # type: ignore[arg-type]
    return None


def field_name(path: str, fetched: Refetched | None) -> str:
    """`outline` for `batch[2]`, if that is what the Dataset's `return` calls it."""
    index = path.removeprefix("batch[").removesuffix("]")
    if fetched is None or not (index.isdigit() and fetched.has_default_collate):
        return path
    site = next(iter(fetched.returns.values()), None)
    return syntax.variable_returned_at(site, int(index)) or path
