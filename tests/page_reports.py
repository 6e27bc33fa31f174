"""Reports and previews that fill every part of the page."""

import dataclasses
import math

import numpy as np

from whynan import records
from whynan.arrays import pattern
from whynan.report import previews


def place(record, file, line, source, expression, **more):
    column = source.index(expression)
    span = {"column": column, "end_column": column + len(expression), "expression": expression}
    return record(file=file, line=line, function="forward", source=source, **span, **more)


def full_report():
    bad = np.zeros((4, 6, 24, 32), dtype=bool)
    bad[2, 1:4, -2:] = True
    history = [
        records.Reading(step=step, loss=2 / (1 + step), grad_norm=3.0**step, learning_rate=1e-3, loss_scale=65536.0)
        for step in range(12)
    ]
    return records.Report(
        step=12,
        phase="forward",
        cause="zero-division",
        value="NaN",
        summary="0 / 0",
        detail="`area` is 0 in 1 of 4 places.",
        birth=place(
            records.Birth,
            *("losses.py", 31, "        return 1 - overlap / area", "overlap / area"),
            module="criterion.dice",
            module_type="Dice",
            op="aten.div.Tensor",
            dtype="float16",
            node="DivBackward0",
            library=place(records.Place, "torch/_tensor.py", 40, "return f(*args)", "f(*args)"),
        ),
        symptom=records.SymptomRecord(kind="loss", text="the loss is NaN", step=12),
        notes=("The mask is `empty`.",),
        unseen=("The loader's workers were not watched.",),
        trail=(
            place(records.Stop, "losses.py", 30, "area = mask.sum((1, 2))", "mask.sum((1, 2))", seen="a sum of zeros"),
            place(records.Stop, "train.py", 8, "crop = Crop(24)", "Crop(24)", seen="sets the size", role="setting"),
            place(records.Stop, "data.py", 12, "mask = mask[:size]", "mask[:size]", seen="all zeros", role="origin"),
        ),
        spread=(place(records.Stop, "train.py", 52, "loss = bce + dice", "bce + dice", seen="NaN", module="head"),),
        loss_term=place(records.Place, "train.py", 52, "loss = bce + dice", "dice"),
        samples=(records.Sample(position=2, dataset_index="tile-50"),),
        batch=records.Batch(
            size=4,
            fields=(records.BatchField(name="image", shape=(4, 3, 24, 32), dtype="float32", finite_range=(0.0, 1.0)),),
            loader=records.Place(file="train.py", line=20),
        ),
        changes=("`mask` is all zeros. In 12 healthy steps it never was.",),
        history=(*history, records.Reading(step=12, loss=math.nan, grad_norm=math.inf)),
        fixes=(
            records.Fix(summary="float64", outcome="no help", example="model.double()"),
            records.Fix(
                summary="put a floor under `area`",
                verified=True,
                outcome="works",
                effect="hides",
                remark="the mask stays empty",
                diff="# losses.py:31\n- overlap / area\n+ overlap / area.clamp(min=1)",
                edits=(
                    records.Edit(file="losses.py", line=31, old="overlap / area", new="overlap / area.clamp(min=1)"),
                ),
                loss=0.25,
                loss_change=0.002,
                compared_with="the other samples",
            ),
            records.Fix(summary="leave out the item", example="if index == 50:\n    continue"),
        ),
        kernel=records.KernelEvidence(
            verdict="maths",
            reason="float64 gives NaN in the same places.",
            experiments=(records.Experiment(name="in float64", outcome="the same NaN"),),
            memory_faults=("No read was out of bounds.",),
        ),
        pattern=pattern.describe(bad),
        peaks=tuple(
            records.Peak(module=f"blocks.{at}.mlp", dtype="float16", largest=2.3**at, limit=65504, overflowed=at == 11)
            for at in range(14)
        ),
        replay="exact",
        weights="intact",
        environment={"torch": "2.6.0", "device": "cpu"},
    )


def full_previews():
    image = np.random.default_rng(0).random((4, 3, 24, 32), dtype=np.float32)
    image[2, :, -2:] = np.nan
    mask = image[:, 0] > 0.5
    mask[2] = False
    fields = [("image", image), ("mask", mask), ("tokens", np.arange(40).reshape(4, 10)), ("label", np.arange(4))]
    return previews.make(fields, [2], [48, 49, "tile-50", 51], None)


def with_every_string(value, change):
    """A copy of a record in which each free string went through `change`."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, tuple | list):
        return type(value)(with_every_string(item, change) for item in value)
    if isinstance(value, dict):
        return {change(key): change(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.name != "png"]
        return dataclasses.replace(value, **{name: with_every_string(getattr(value, name), change) for name in names})
    return value
