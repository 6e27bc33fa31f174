"""What a diagnosis found, as plain frozen records. `report.json` is a `Report`, field for field.

Every field is a promise: add new ones with a default. One that goes needs a step in incident/migration.py.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

FORMAT = 1

# The values that this version writes. The records' fields are plain strings, since a later version may write others.
CauseName = Literal[
    "zero-division", "domain", "overflow", "underflow", "inf-arithmetic", "empty-reduction", "singular-gradient",
    "divergence", "bad-input", "bad-state", "uninitialized", "ragged-batch", "kernel", "unknown",
    "outlier-sample", "near-singularity", "bad-update",
]  # fmt: skip
Phase = Literal["setup", "data", "forward", "backward", "optimizer", "unknown"]
Stage = Literal["setup", "training", "evaluation", "inference"]
SymptomKind = Literal[
    "loss", "gradient", "parameter", "optimizer-state", "buffer", "scaler", "output", "crash", "collate", "device",
    "peer", "spike",
]  # fmt: skip
# An origin made the value what it is, a setting chose a guilty option, and a passage only handed the value on.
Role = Literal["origin", "setting", "passage"]
FixOutcome = Literal["works", "no help", "not tried"]
FixEffect = Literal["cures", "guards", "hides"]
# What a fix is meant to do to healthy steps. "training" is for a setting that changes them, such as a rate or a dtype.
FixReach = Literal["nothing", "rounding", "training"]
# "unchecked" means that there was nothing finite to compare.
Exactness = Literal["exact", "inexact", "unchecked", "vanished", "none"]
# "non-finite" and "diverged" weights were not touched by the failing step, but are not fit to go on from either.
WeightsState = Literal["intact", "restored", "overwritten", "non-finite", "diverged", "unknown"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Place:
    """A span of source. `column` and `end_column` count characters of `source`, which is the whole first line."""

    file: str = ""
    line: int = 0
    function: str = ""
    source: str = ""
    column: int = 0
    end_column: int = 0
    expression: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Birth(Place):
    """The innermost line of the user's own code where the bad value was made."""

    module: str | None = None
    module_type: str | None = None
    op: str | None = None
    dtype: str | None = None
    # The autograd node that was running, for a birth in backward.
    node: str | None = None
    # The innermost library line below the user's line.
    library: Place | None = None
    device: str | None = None
    # By their names in the operator's schema: each tensor's dtype and shape, and the options that shape the result.
    operands: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, kw_only=True)
class Stop(Place):
    """One line that a value passed through, and what was seen there."""

    seen: str = ""
    module: str | None = None
    module_type: str | None = None
    # `seen` ends by naming the module, since the line alone does not tell which it was.
    seen_names_module: bool = False
    op: str | None = None
    role: str = "passage"
    # It is where the user chose a value: a key of a configuration file, a constant, or with no `file` a flag.
    is_choice: bool = False
    # The line of a library, below the user's, that `seen` is about.
    library: Place | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class SymptomRecord:
    """How the fault showed itself."""

    kind: str = ""
    text: str = ""
    step: int = 0
    iteration: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Sample:
    """One responsible position in the batch."""

    position: int
    dataset_index: int | str | None = None
    # As its owner knows it: a file, an id or a key.
    name: str | None = None
    # The index that the loader asked for, where a subset or a split maps that to another.
    index_in_split: int | None = None
    # The item's strings, named integers and decoded token ids, and the files opened while it was fetched.
    fields: dict[str, str] = field(default_factory=dict)
    files: tuple[str, ...] = ()
    # The bad row of an embedding that this sample looks up.
    token: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class BatchField:
    """One tensor of the batch."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    # None when nothing is finite.
    finite_range: tuple[float, float] | None = None
    non_finite: int = 0
    # In a ragged batch: whether this item's shape is the unusual one.
    is_odd: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Batch:
    """The batch as the model saw it."""

    size: int | None = None
    fields: tuple[BatchField, ...] = ()
    loader: Place | None = None
    default_batch_size: bool = False
    # The expression that the script gave the loader as its dataset.
    dataset: str | None = None
    # What is odd about the responsible sample's numbers, as a sentence.
    oddity: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Reading:
    """The cheap figures of one update. None was not measured; the others may be NaN or infinite."""

    step: int
    loss: float | None = None
    grad_norm: float | None = None
    learning_rate: float | None = None
    loss_scale: float | None = None
    # The step as the user's own log counts it.
    iteration: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Edit:
    """Replace the text `old`, which starts on `line` of `file`, with `new`. An insertion has no `old`."""

    file: str
    line: int
    old: str
    new: str
    # In characters.
    column: int = 0
    # Of the file's text as it was when the edit was made.
    digest: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class ArgumentEdit:
    """Replace the words `old` of the job's command with `new`. With no `old`, they are added at its end."""

    old: tuple[str, ...]
    new: tuple[str, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Fix:
    """A change to the script, and what came of trying it."""

    summary: str
    # True only when the text of its edits was run on the failing step, and everything stayed finite.
    verified: bool = False
    # Its text was not run, but the step stayed finite in an experiment that stands for it.
    helped: bool = False
    outcome: str = "not tried"
    # Only for a fix that works.
    effect: str | None = None
    remark: str = ""
    # The summary is the new code itself, and no sentence.
    is_expression: bool = False
    # For a fix that changes one expression: that expression.
    place: Place | None = None
    # The lines of the user's that it changes. None where no edit was looked for.
    diff: str | None = None
    # For advice that is no edit: code in general names, such as `model`.
    example: str = ""
    # What `whynan fix` would write. Empty if no place for it was found, or if it is not fit to be a patch.
    edits: tuple[Edit, ...] = ()
    arguments: tuple[ArgumentEdit, ...] = ()
    # A `FixReach`. None in an incident from before fixes were judged by healthy steps.
    reach: str | None = None
    # For the advice to leave items out: each that was found to fail, by its file or name if it has one.
    items: tuple[str, ...] = ()
    # For a fix that did not help: where the bad value is born with it, if that is somewhere else.
    next_birth: Place | None = None
    loss: float | None = None
    # Relative distances from the run that `compared_with` names.
    loss_change: float | None = None
    gradient_change: float | None = None
    compared_with: str | None = None
    # Finite, but it changes healthy batches, or the update would wreck the weights.
    is_harmful: bool = False

    @property
    def is_patch(self) -> bool:
        return bool(self.edits or self.arguments)


@dataclass(frozen=True, slots=True, kw_only=True)
class Experiment:
    """One more run of the guilty operator, with one thing changed."""

    name: str
    outcome: str


@dataclass(frozen=True, slots=True, kw_only=True)
class KernelEvidence:
    """Whether the maths or the kernel is to blame, and the experiments behind that."""

    # "kernel", "maths" or "unknown"
    verdict: str = "unknown"
    # The evidence that decided, as a sentence.
    reason: str = ""
    experiments: tuple[Experiment, ...] = ()
    memory_faults: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Precision:
    """The dtypes in which the failing step ran."""

    # What autocast cast to, if it was on anywhere in the step.
    autocast: tuple[str, ...] = ()
    weights: tuple[str, ...] = ()
    loss_scale: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Pattern:
    """Where the bad elements of one tensor lie. Each grid is small and holds the share of bad elements per cell."""

    words: str = ""
    shape: tuple[int, ...] = ()
    bad: int = 0
    # Over the last two axes.
    plane: tuple[tuple[float, ...], ...] = ()
    # Over the first two axes: a row per sample, a column per channel.
    by_sample: tuple[tuple[float, ...], ...] = ()
    # The tensor's name, and the index of its first bad element.
    tensor: str = ""
    first: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Peak:
    """The largest finite magnitude that a module's operators made in half precision."""

    module: str
    dtype: str
    largest: float
    limit: float
    overflowed: bool = False
    # The bad value was born in this module.
    failed: bool = False
    module_type: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Share:
    """The part that a sample, by its position, or a module has in a spike."""

    name: str
    share: float
    module_type: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class SpikeRecord:
    """A finite jump, and the experiments that were made on it."""

    # "loss" or "gradient norm"
    figure: str
    value: float
    # The largest in the updates before, and the multiple of that from which a value counted as a spike.
    usual: float
    factor: float
    experiments: tuple[str, ...] = ()
    sample_shares: tuple[Share, ...] = ()
    module_shares: tuple[Share, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class ParameterMove:
    """The largest change that an update was seen to make to a parameter, and its largest weight before that."""

    parameter: str
    change: float
    weight: float


@dataclass(frozen=True, slots=True, kw_only=True)
class OnsetRecord:
    """The update that damaged the weights, or after which the loss began to grow."""

    step: int
    iteration: int
    reason: str = "rate"
    learning_rate: float | None = None
    # The line behind the reason.
    place: Place = field(default_factory=Place)
    moves: tuple[ParameterMove, ...] = ()
    # The same, as sentences.
    findings: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Checkpoint:
    """One that the job wrote or resumed from, and the updates that it holds."""

    path: str
    iteration: int
    is_spoiled: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Resume:
    """What a stopped job can go on from."""

    # What whynan saved, as of just before the failing step.
    state: str | None = None
    # The job's own newest good checkpoint, and how many updates lie between that and the fault.
    checkpoint: str | None = None
    steps_back: int | None = None
    checkpoints: tuple[Checkpoint, ...] = ()
    # The code that loads the state, in the script's own names.
    lines: tuple[str, ...] = ()
    # What the state lacks; or why there is none.
    missing: tuple[str, ...] = ()
    not_saved: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    """One fault, with no tensors. docs/incident-format.md describes each field."""

    format: int = FORMAT
    step: int = 0
    # The count that the user's own log shows.
    iteration: int | None = None
    # The run was resumed, and nothing said after how many updates. So the count begins at the resume.
    counts_from_resume: bool = False
    stage: str | None = None
    rank: int = 0
    phase: str = "unknown"
    cause: str = "unknown"
    # What was born: "NaN", "Inf", "non-finite" or "spike".
    value: str = "non-finite"
    # The cause in a few words, such as "0 / 0", and again as a sentence with its numbers.
    summary: str = ""
    detail: str = ""
    birth: Birth = field(default_factory=Birth)
    symptom: SymptomRecord = field(default_factory=SymptomRecord)
    notes: tuple[str, ...] = ()
    # What whynan could not see.
    unseen: tuple[str, ...] = ()
    # The same, for programs: each a `BlindSpotKind`.
    unseen_kinds: tuple[str, ...] = ()
    # Upstream of the birth, nearest first.
    trail: tuple[Stop, ...] = ()
    # Downstream of the birth, ending at the symptom.
    spread: tuple[Stop, ...] = ()
    loss_term: Place | None = None
    samples: tuple[Sample, ...] = ()
    batch: Batch | None = None
    changes: tuple[str, ...] = ()
    history: tuple[Reading, ...] = ()
    fixes: tuple[Fix, ...] = ()
    kernel: KernelEvidence | None = None
    pattern: Pattern | None = None
    peaks: tuple[Peak, ...] = ()
    spike: SpikeRecord | None = None
    onset: OnsetRecord | None = None
    replay: str = "none"
    weights: str = "unknown"
    resume: Resume = field(default_factory=Resume)
    # How often this cause was seen in a run that went on.
    occurrences: int = 1
    # Under `--on-fault skip`: the responsible dataset items of all the updates that were dropped for this cause.
    skipped_items: tuple[int | str, ...] = ()
    # The same as their owner knows them, as far as they have names.
    skipped_names: tuple[str, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)
    # The keys of `environment` that are packages which the run had imported.
    packages: tuple[str, ...] = ()
    precision: Precision | None = None
