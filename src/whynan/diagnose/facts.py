"""What a diagnosis observes, each as a kind with numbers. describe/ has the sentence for each kind."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor

from whynan.capture.spikes import Figures
from whynan.records import CauseName, Role
from whynan.source.settings.setting import Setting
from whynan.support.sites import Site
from whynan.trace.graph import Op
from whynan.trace.trail import Hop, Sought

ReasonKind = Literal[
    "kernel", "optimizer's kernel", "outside write", "undefined", "collective", "learning rate", "python number",
    "written infinity", "infinity meets", "masked row", "infinite operand", "empty", "never written", "partly written",
    "batch", "file", "input", "state", "checkpoint", "not seen", "compiled only", "does not recur", "lost device",
    "cast overflow", "fast path", "written state", "spike", "made unseen", "kept",
]  # fmt: skip
SightingKind = Literal[
    "hop", "writes", "holds", "makes", "allocates", "wrote", "reads tensor", "reads file",
    "trains", "loads", "creates", "arrives", "returns field", "returns item", "returns shape", "communication hook",
    "optimizer", "optimizer with rate", "autocast", "framework's autocast", "framework's scaler", "cast", "argument",
    "keyword", "builds", "restores optimizer", "assigns", "native call", "sets other part", "onset",
    "copies", "chosen", "starts from", "can write", "returns value",
]  # fmt: skip
NoteKind = Literal[
    "reached model", "made bad", "masked", "compiled only", "does not recur", "cudnn searches", "memory fault",
    "waited", "waited in", "written into", "cached", "copied", "fails again", "layers fail too",
]  # fmt: skip
BlindSpotKind = Literal[
    "no tape", "other thread", "lost device", "birth out of memory", "birth interrupted", "birth failed",
    "part out of memory", "part interrupted", "part failed", "fixes failed", "optimizer's kernel", "other rank",
    "python number", "stream", "other batch", "outside torch", "earlier step", "call failed", "call needs ranks",
    "aliased apply", "stale", "severed", "cut short", "lost weights", "unchecked source", "cudnn dropout",
    "earlier step for rerun", "way from numpy", "untaped", "previous batch", "spike not replayed",
    "spike on other rank", "spike across ranks", "spike after write", "no room for weights", "some fixes failed",
]  # fmt: skip
OnsetKind = Literal[
    "rate", "schedule", "negative rate", "lost state", "restored state", "new optimizer", "unfrozen", "second moment",
    "coarse moment", "untrained weight", "weight decay",
]  # fmt: skip
DifferenceKind = Literal["growth", "layout", "non-finite", "out of range", "constant", "setting"]


class Reason(NamedTuple):
    """Why the value was bad, where no rule about an operator says it."""

    kind: ReasonKind
    # Of the operator, function, optimizer or tensor that it is about.
    name: str = ""
    number: float = math.nan
    # How many elements are like that, of how many.
    bad: int = 0
    total: int = 1
    operands: tuple[float, ...] = ()
    file: str = ""
    # In that file.
    key: str = ""
    other_bad_keys: int = 0
    # In the optimizer's state for the parameter `name`.
    state_key: str = ""
    numpy_warning: str = ""
    # Whether that warning came in the run itself, and not in a second fetch of the batch.
    is_first_warning: bool = False
    # Whether it came on an earlier step than the value's use.
    is_old_warning: bool = False
    dtype: str = ""


class Explanation(NamedTuple):
    """What a rule concludes."""

    cause: CauseName
    summary: str
    detail: str
    # The position of the operand to trace upstream, and what about it is to be explained.
    guilty: int | None = None
    sought: Sought = "value"


class Sighting(NamedTuple):
    """One line upstream of the birth, and what it did to the value."""

    kind: SightingKind
    site: Site | None
    role: Role = "passage"
    name: str = ""
    # The element; or, where its shape matters, None.
    number: float | None = None
    shape: tuple[int, ...] | None = None
    file: str = ""
    dtype: str = ""
    module_type: str = ""
    op: Op | None = None
    hop: Hop | None = None
    # The library's line that reads an argument.
    reader: Site | None = None
    iteration: int = 0
    # Where a value was chosen, which need be no line of Python.
    setting: Setting | None = None


class Passage(NamedTuple):
    """One operator downstream of the birth, with the value that it gave."""

    op: Op
    number: float
    turns_nan: bool


class Note(NamedTuple):
    """Something that helps to understand the fault."""

    kind: NoteKind
    name: str = ""
    site: Site | None = None
    calls: int = 0


class BlindSpot(NamedTuple):
    """Something that the diagnosis could not see."""

    kind: BlindSpotKind
    name: str = ""
    site: Site | None = None
    error: Exception | None = None


class Difference(NamedTuple):
    """One way in which the failing step is unlike the healthy ones."""

    kind: DifferenceKind
    name: str
    now: float | str | tuple[int, ...]
    then: float | str | tuple[int, ...] = 0.0
    # The steps of `then` and `now`.
    then_step: int = 0
    now_step: int = 0
    # How many batches were compared, and the range that they lay in.
    batches: int = 0
    low: float = 0.0
    high: float = 0.0


class Oddity(NamedTuple):
    """A field in which the sample at `position` is unlike the healthy ones of its batch."""

    kind: Literal["non-finite", "zeros", "constant"]
    name: str
    position: int
    number: float
    bad: int
    total: int


class Outlier(NamedTuple):
    """A value of the batch, and the largest that healthy samples have there. `field` is empty if it is in none."""

    field: str
    number: float
    usual: float


class SpikeEvidence(NamedTuple):
    """The figures of each experiment on a spike. None for one that could not be made."""

    replayed: Figures | None = None
    previous_batch: Figures | None = None
    without_culprits: Figures | None = None
    outlier: Outlier | None = None
    sample_shares: tuple[tuple[int, float], ...] = ()
    # Each module's name and type, and its share.
    module_shares: tuple[tuple[tuple[str, str | None], float], ...] = ()


class Moved(NamedTuple):
    """The largest change that an update made to a parameter, and the largest weight there before."""

    parameter: Tensor
    position: int
    group: int
    name: str
    change: float
    weight: float
    # What the change is judged against.
    scale: float
    rate: float | None


class Onset(NamedTuple):
    """The update at which training went wrong, and the line behind what was special about it."""

    kind: OnsetKind
    step: int
    site: Site | None
    rate: float | None = None
    # The parameters that moved most, on that step or on the first one after it that was measured.
    moved: tuple[Moved, ...] = ()
    measured_step: int | None = None
    rate_site: Site | None = None
    schedule: Site | None = None
    optimizer: Any = None
    # The line that made the update, if it was measured.
    update_site: Site | None = None
    # The first of the updates that applied the same backward pass, which the user counts as one.
    counted_as: int = 0
    measured_as: int = 0
    is_gradual: bool = False
    # The parameter, the number and the earlier step that the kind is about.
    name: str = ""
    number: float = math.nan
    then_step: int = 0
    # Where a schedule raised the rate: the factor of its latest change.
    factor: float = math.nan

    @property
    def is_after_resume(self) -> bool:
        return self.kind in ("lost state", "restored state")

    @property
    def is_from_rounding(self) -> bool:
        """The optimizer's dtype is to blame, at any rate."""
        return self.kind == "coarse moment"

    @property
    def is_from_write(self) -> bool:
        """A line of the script made the weight large, and no optimizer did."""
        return self.kind == "untrained weight"


class RaggedItems(NamedTuple):
    """Items that cannot be stacked, because one field differs in shape."""

    field: str
    # By position in the batch. A shape is None where the item lacks the field.
    items: list[int | str | None]
    shapes: list[tuple[int, ...] | None]
    odd_positions: list[int]
    other_fields: list[str]
    # By position. Only where no item is blamed, and so none is named as a sample.
    names: Sequence[str | None] = ()
