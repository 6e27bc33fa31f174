"""With `--spikes`: compare each update's loss and gradient norm with those of the updates before it."""

from __future__ import annotations

import itertools
import statistics
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from whynan.backend.optimizers import gradients_of, parameters_of
from whynan.backend.structures import Slot
from whynan.capture import calls
from whynan.capture.alarms import Alarm, Answer
from whynan.capture.batches import BatchPart
from whynan.capture.spikes import Figures, PastStep, Spike
from whynan.capture.tape import Entry, Tape
from whynan.support.sites import Site
from whynan.support.weak_ids import WeakIdMap
from whynan.watcher.state import Watcher

WINDOW, LEAST_HISTORY = 32, 20
# Single samples differ far more than batches do, so they get a longer window and a higher limit.
_SINGLE_SAMPLES = 4
# A figure up to this many times an earlier one is at a level that the run has had before.
_FAMILIAR = 3.0
# A figure is steady if its largest is at most this many times its median. The threshold is then divided by this.
_STEADY, _STEADY_DISCOUNT = 2.0, 10.0
# In a rerun, the growth from the onset of a divergence at which it is diagnosed.
_ONSET_FACTOR = 10.0
# A spike may take this many updates to reach its height.
_RISE_UPDATES = 2
_MODELS_KEPT = 4


class _Track:
    """The figures of one optimizer's latest updates."""

    def __init__(self) -> None:
        self.figures: deque[Figures] = deque(maxlen=WINDOW * _SINGLE_SAMPLES + _RISE_UPDATES)
        self.batch_sizes: deque[int] = deque(maxlen=WINDOW)
        self.peak = Figures()
        self.previous: PastStep | None = None
        # Whether the script wrote to weights before this update, and whether that was a change from its routine.
        self.has_written = self.follows_a_write = False
        self.most_trained = 0
        # For how many more updates a spike is an aftermath, or has to be above all that the run has had.
        self.quiet_for = self.wary_for = 0

    def latest(self, count: int) -> list[Figures]:
        return list(itertools.islice(reversed(self.figures), count))

    def expect_more(self) -> None:
        """The spikes that follow belong to this one."""
        self.quiet_for = WINDOW


def _is_rising(figures: Figures, latest_first: list[Figures]) -> bool:
    """Whether this update tops the last few in both figures, so that those may be the start of the same spike."""
    return all(abs(mine) >= theirs for mine, theirs in zip(figures, Figures.largest(latest_first), strict=True))


def _tops_a_steady_run(figures: Figures, window: list[Figures], peak: Figures, factor: float) -> bool:
    """A language model's loss is steady and has little room above it, so even a wrecked one rises only a few times."""
    rises = zip(figures.over(peak), zip(*window, strict=True), strict=True)
    return any(rise > factor and max(sizes) <= _STEADY * statistics.median(sizes) for rise, sizes in rises)


def _lines(tape: Tape) -> set[Site | None]:
    """Those that computed something between the first call of a model and the last backward pass."""
    entries = list(map(Entry._make, tape.entries[min(tape.training_calls, default=0) :]))
    end = max((at for at, entry in enumerate(entries) if entry.kind == calls.BACKWARD), default=0)
    return {entry.site for entry in entries[:end] if entry.kind in (calls.PURE, calls.MODULE) and entry.context.grad}


class _Judged(NamedTuple):
    track: _Track
    update: PastStep
    batch_size: int
    is_spike: bool


class Spikes:
    """`judge` is called before each update, and `conclude` once it is known what becomes of that."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._tracks: WeakIdMap[_Track] = WeakIdMap()
        # The shapes and the figures of the last few models, which outlive their optimizers.
        self._models: deque[tuple[Counter[Any], deque[Figures]]] = deque(maxlen=_MODELS_KEPT)
        self._judged: _Judged | None = None

    def judge(
        self, optimizer: Any, step: int, losses: Sequence[tuple[Slot | None, float]], norm: float, may_doubt: bool
    ) -> Alarm | None:
        """`optimizer` is None for an update by hand. `may_doubt` is False where all ranks must act alike."""
        watcher, figures = self._watcher, Figures(sum(loss for _, loss in losses), norm)
        track, size = self._tracks.get(optimizer or self), self._batch_size()
        is_first = track is None
        track = self._new_track(optimizer, figures) if track is None else track
        self._notice_other_writers(track)
        # The norm of more parameters than before is no measure of anything.
        trained = 0 if optimizer is None else len(gradients_of(optimizer))
        compared = figures._replace(norm=0.0) if trained > track.most_trained else figures
        track.most_trained = max(track.most_trained, trained)
        alarm = None if is_first or track.quiet_for else self._alarm(track, step, losses, compared, size)
        if alarm is not None and alarm.tentative and not may_doubt:
            alarm = None
        update = PastStep(step, [*watcher.tapes.earlier[-1:], watcher.tapes.current], losses, figures)
        self._judged = _Judged(track, update, size, alarm is not None)
        return alarm

    def conclude(self, answer: Answer) -> None:
        judged, self._judged = self._judged, None
        if judged is not None and answer is Answer.SKIP_ON_DAMAGED_WEIGHTS:
            judged.track.expect_more()
        if judged is None or answer.skips_update:
            return
        track, update, batch_size, is_spike = judged
        # Its batch has to last until the next update.
        track.previous, update.tapes[-1].is_evidence = update, True
        track.quiet_for, track.wary_for = max(0, track.quiet_for - 1), max(0, track.wary_for - 1)
        if is_spike and answer is Answer.GO_ON:
            track.expect_more()
        if not self._is_past_onset(update.step):
            track.figures.append(update.figures)
            track.batch_sizes.append(batch_size)
        if not track.quiet_for:
            track.peak = Figures.largest((track.peak, update.figures))

    def _is_past_onset(self, step: int) -> bool:
        return self._watcher.counts.onset_step is not None and step > self._watcher.counts.onset_step

    def _alarm(
        self, track: _Track, step: int, losses: Sequence[tuple[Slot | None, float]], figures: Figures, size: int
    ) -> Alarm | None:
        watcher, is_at_onset = self._watcher, self._is_past_onset(step)
        usual_size = statistics.median_high(track.batch_sizes) if track.batch_sizes else size
        scope = _SINGLE_SAMPLES if usual_size == 1 else 1
        window = track.latest(1 if is_at_onset else WINDOW * scope + _RISE_UPDATES)
        is_early = len(window) < LEAST_HISTORY and not is_at_onset
        if not window or (is_early and not watcher.provenance.has_loaded_file):
            return None
        if not (is_at_onset or watcher.settings.spikes):
            return None
        # The mean of a short batch is rougher.
        shortness = max(1, usual_size / size if size else 1)
        factor = _ONSET_FACTOR if is_at_onset else watcher.settings.spike_factor * max(scope, shortness)
        if len(window) >= LEAST_HISTORY + _RISE_UPDATES and _is_rising(figures, window[:_RISE_UPDATES]):
            window = window[_RISE_UPDATES:]
        usual = Figures.largest(window := window[: WINDOW * scope])
        ratios = figures.over(usual)
        if is_slight := max(ratios) <= factor:
            factor = max(_STEADY, watcher.settings.spike_factor / _STEADY_DISCOUNT) * shortness
            if is_early or is_at_onset or not _tops_a_steady_run(figures, window, track.peak, factor):
                return None
        is_familiar = max(figures.over(track.peak)) <= _FAMILIAR and not is_at_onset
        if is_familiar and track.wary_for:
            return None
        # A term that joins the loss, such as a penalty on every nth step, may well raise it.
        has_new_term = track.previous is not None and not _lines(watcher.tapes.current) <= _lines(
            track.previous.tapes[-1]
        )
        is_slight |= has_new_term and not is_at_onset
        is_in_loss = ratios.loss**2 > factor
        spike = Spike(
            slot=max(losses, key=lambda pair: abs(pair[1]))[0] if is_in_loss else None,
            figures=figures,
            usual=usual,
            factor=factor,
            window=len(window),
            previous=track.previous,
            is_early=is_early,
            is_slight=is_slight,
            follows_a_write=track.follows_a_write,
        )
        return watcher.alarm(spike, step=step, losses=losses, tentative=is_familiar or is_early or is_slight)

    def _new_track(self, optimizer: Any, first: Figures) -> _Track:
        """A resume goes on where a model of the same shape left off. A fresh one, as for a new fold, starts higher."""
        track = self._tracks.set(optimizer or self, _Track())
        shapes = Counter(() if optimizer is None else (parameter.shape for parameter in parameters_of(optimizer)))
        for known, figures in reversed(self._models):
            latest = list(figures)[-WINDOW:]
            if known <= shapes and latest and max(first.over(Figures.largest(latest))) <= _FAMILIAR:
                track.figures.extend(figures)
                track.peak = Figures.largest(figures)
                break
        self._models.append((shapes, track.figures))
        return track

    def _notice_other_writers(self, track: _Track) -> None:
        """A loss may well jump when the script loads or overwrites weights, as it does those of a target network."""
        watcher, previous = self._watcher, track.previous
        if previous is not None:
            since = [tape for tape in watcher.tapes.all() if tape.step > previous.step]
            has_written = any(tape.written for tape in since)
            has_loaded = watcher.provenance.last_load_step > previous.step
            track.follows_a_write = has_loaded or (has_written and not track.has_written)
            if track.follows_a_write:
                track.wary_for = WINDOW
            track.has_written = has_written

    def _batch_size(self) -> int:
        """Over all micro-batches. 0 if it is not known."""
        parts = [
            held.source for held in self._watcher.tapes.current.held.values() if isinstance(held.source, BatchPart)
        ]
        fetches = {id(part.fetch): part.fetch for part in parts}.values()
        indexed = [len(fetch.indices) for fetch in fetches if isinstance(fetch.indices, list | tuple)]
        sizes = indexed or [fetch.notes.inputs.rows for fetch in fetches]
        return sum(sizes) or self._watcher.history.last_inputs.rows * self._watcher.tapes.current.passes
