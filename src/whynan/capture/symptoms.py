"""The ways in which a fault shows. Each knows which tensor to look for in a replay, and whether a trial cured it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from torch import Tensor

from whynan.backend import optimizers
from whynan.backend.structures import Slot
from whynan.backend.tensors import has_nan, has_nan_or_positive_infinity, is_bad, non_finite
from whynan.capture.batches import Fetch
from whynan.capture.buffers import BufferKey
from whynan.records import SymptomKind


class ReplayedStep(Protocol):
    """What a symptom may look at once the step has run again."""

    values: dict[int, Tensor]
    optimizer: Any

    def bad_gradient(self) -> Tensor | None: ...

    def gradients(self) -> dict[Tensor, Tensor]: ...


@dataclass(frozen=True, eq=False, kw_only=True)
class Symptom:
    """The base of all symptoms: a bad value in a slot of the tape.

    Other code asks a symptom for its traits. It names a class only to reach that class's own fields.
    """

    kind: ClassVar[SymptomKind]
    # Whether it shows at an update, which `--on-fault skip` could drop.
    has_update: ClassVar[bool] = True
    # Where it shows. For a loss, a replay can end before backward; after an update, it has to make the update.
    is_in_loss: ClassVar[bool] = False
    is_in_gradients: ClassVar[bool] = False
    is_after_update: ClassVar[bool] = False
    is_in_evaluation: ClassVar[bool] = False
    # The script made something of the value that looks valid.
    is_converted: ClassVar[bool] = False
    # A replay has to run every call, and the failing call's error is expected.
    is_crash: ClassVar[bool] = False
    # Nothing on the device can be read or put back.
    has_lost_device: ClassVar[bool] = False
    # A scaler has been dropping the updates already.
    is_row_of_skips: ClassVar[bool] = False
    # The value is merely far too large.
    is_finite: ClassVar[bool] = False
    # Whether a replay needs the step's writes and backward passes too, and not only what computes the value.
    needs_effects: ClassVar[bool] = True
    slot: Slot | None = None
    value: float | None = None

    @property
    def is_fatal(self) -> bool:
        """Whether the program has already died of it."""
        return False

    @property
    def test_entry(self) -> int | None:
        """The entry of the tape at which the script's own test found it. What follows is the script's answer."""
        return None

    @property
    def state_tensor(self) -> Tensor | None:
        """The parameter or buffer that it is about, if there is one."""
        return None

    def tensor_in(self, replay: ReplayedStep) -> Tensor | None:
        """The replay's version of the tensor that raised the alarm."""
        return self.state_tensor if self.slot is None else replay.values.get(self.slot)

    def bad_elements(self, tensor: Tensor) -> Tensor:
        """Which elements of that tensor show the fault."""
        return non_finite(tensor)

    def is_cured(self, replay: ReplayedStep) -> bool:
        tensor = self.tensor_in(replay)
        return tensor is None or not self.bad_elements(tensor).any()

    def stands_without_replay(self) -> bool:
        """Whether a tentative alarm is a fault even though no replay confirmed it."""
        return self.state_tensor is not None and has_nan(self.state_tensor)


class LeftBehind(Symptom):
    """Never an alarm of its own: a tensor that an old tape left, for a replay of that tape to compute again."""

    kind = "parameter"
    has_update = False
    needs_effects = False


class BadLoss(Symptom):
    """The loss was not finite when the update was due."""

    kind = "loss"
    is_in_loss = True


@dataclass(frozen=True, eq=False, kw_only=True)
class FailedTest(BadLoss):
    """The script's own test, at this entry of the tape, found a non-finite value, and no update followed."""

    has_update = False
    entry: int
    ended_in_failure: bool = False
    error: BaseException | None = None

    @property
    def is_fatal(self) -> bool:
        return self.ended_in_failure

    @property
    def test_entry(self) -> int:
        return self.entry


@dataclass(frozen=True, eq=False, kw_only=True)
class BadGradient(Symptom):
    """A gradient was not finite when the update was due."""

    kind: ClassVar[SymptomKind] = "gradient"
    is_in_gradients = True
    parameter: Tensor | None = None

    @property
    def state_tensor(self) -> Tensor | None:
        return self.parameter

    def tensor_in(self, replay: ReplayedStep) -> Tensor | None:
        gradient = None if self.parameter is None else self.parameter.grad
        return gradient if gradient is not None and is_bad(gradient) else replay.bad_gradient()

    def stands_without_replay(self) -> bool:
        return False


@dataclass(frozen=True, eq=False, kw_only=True)
class EndlessSkips(BadGradient):
    """A GradScaler, or DeepSpeed, has skipped this many updates in a row."""

    kind = "scaler"
    is_row_of_skips = True
    count: int


class PeerFault(BadGradient):
    """Another rank saw a fault in this update."""

    kind = "peer"


@dataclass(frozen=True, eq=False, kw_only=True)
class BadParameter(Symptom):
    """The script wrote a non-finite value into a parameter."""

    kind: ClassVar[SymptomKind] = "parameter"
    parameter: Tensor

    @property
    def state_tensor(self) -> Tensor | None:
        return self.parameter

    def stands_without_replay(self) -> bool:
        return has_nan_or_positive_infinity(self.parameter)


@dataclass(frozen=True, eq=False, kw_only=True)
class SavedCopy(BadParameter):
    """The script is about to save a non-finite copy of a finite weight, under the key `key`."""

    has_update = False
    key: str


class SavedFromSetUp(BadParameter):
    """A parameter that was about to be saved has been non-finite since before any training."""

    def stands_without_replay(self) -> bool:
        return False


class BadUpdate(BadParameter):
    """An optimizer made, or was about to make, a non-finite weight from a finite loss and finite gradients."""

    is_after_update = True


@dataclass(frozen=True, eq=False, kw_only=True)
class BadOptimizerState(BadUpdate):
    """The same, in the optimizer's state for the parameter."""

    kind = "optimizer-state"
    key: str

    def tensor_in(self, replay: ReplayedStep) -> Tensor | None:
        return dict(optimizers.state_tensors(replay.optimizer, self.parameter)).get(self.key)

    def stands_without_replay(self) -> bool:
        return False


@dataclass(frozen=True, eq=False, kw_only=True)
class BadBuffer(Symptom):
    """Elements of a buffer that were finite no longer are. `fresh` marks them."""

    kind = "buffer"
    buffer: BufferKey
    fresh: Tensor | None = None

    @property
    def state_tensor(self) -> Tensor | None:
        return self.buffer[0].get(self.buffer[1])

    def bad_elements(self, tensor: Tensor) -> Tensor:
        bad = non_finite(tensor)
        return bad if self.fresh is None or self.fresh.shape != bad.shape else bad & self.fresh.to(bad.device)


@dataclass(frozen=True, eq=False, kw_only=True)
class BadOutput(Symptom):
    """With gradients off, the script read out a non-finite value that follows from a model's output."""

    kind = "output"
    has_update = False
    is_in_evaluation = True
    # As against an array.
    is_number: bool = False
    # The script goes on to test whether it is finite.
    is_tested: bool = False
    # The NaN was seen in the model's output itself.
    is_seen: bool = False

    def bad_elements(self, tensor: Tensor) -> Tensor:
        """A mask's -inf may lie beside the fault."""
        if has_nan(tensor):
            return tensor.isnan()
        return non_finite(tensor) if tensor.numel() == 1 else tensor.isposinf()

    def stands_without_replay(self) -> bool:
        return self.is_seen


@dataclass(frozen=True, eq=False, kw_only=True)
class ConvertedOutput(BadOutput):
    """The same, but the call `by` made something of it that looks valid."""

    is_converted = True
    by: str


@dataclass(frozen=True, eq=False, kw_only=True)
class Crash(Symptom):
    """The program died, perhaps of a non-finite value. Without `error`, it exited with a failing status."""

    kind: ClassVar[SymptomKind] = "crash"
    is_crash = True
    error: BaseException | None = None
    # The error says nothing of a non-finite value, so a replay has to show the connection.
    is_unexplained: bool = False

    @property
    def is_fatal(self) -> bool:
        return True


class LostDevice(Crash):
    """An assert in a kernel failed, after which nothing on the device can be read."""

    kind = "device"
    has_lost_device = True


@dataclass(frozen=True, eq=False, kw_only=True)
class FailedFetch(Crash):
    """A DataLoader raised an error instead of giving a batch."""

    kind = "collate"
    fetch: Fetch
    had_gradients_on: bool
