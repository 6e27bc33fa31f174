"""The sentences for notes, blind spots, and what changed."""

from __future__ import annotations

from whynan.capture.clock import Clock
from whynan.describe.phrases import fill
from whynan.diagnose.facts import BlindSpot, BlindSpotKind, Difference, DifferenceKind, Note, NoteKind, Oddity
from whynan.records import Sample
from whynan.support.numbers import places, plural

NOTES: dict[NoteKind, str] = {
    "reached model": "It reached the model in `{name}`.",
    "waited": "The value stayed in a tensor until {site} used it.",
    "waited in": "The value stayed in `{name}` until {site} used it.",
    "cached": "That line ran earlier, and its result was kept in a cache. With the cache emptied it gives the same.",
    "copied": "The step read it from a copy, `{name}`, which {site} made.",
    "fails again": "This is the first of {calls} calls that fail. The others do so on finite operands too.",
    "layers fail too": "This is the first of {calls} layers that fail, even on finite operands. Also: {name}.",
    "written into": "{site} wrote the value into `{name}`.",
    "made bad": "No operator has written to it since it was made, so it was made from values like these.",
    "masked": "`{name}` at {site} hides this element from the loss, but not from backward, which multiplies its zero "
    "gradient by the local derivative: 0 * inf is NaN. Mask the input, not the result.",
    "compiled only": "The same step is finite when run eagerly. Either the compiler's code differs, or it drew other "
    "random numbers, as it does for dropout.",
    "does not recur": "The same step is finite when run again. That points to something outside the step: a kernel "
    "that is not deterministic, memory read out of bounds, faulty hardware, or state that a module keeps in Python.",
    "cudnn searches": "`torch.backends.cudnn.benchmark` is on, so the replay may have got another convolution kernel "
    "than the step did.",
    "memory fault": "The NaN did not recur in the replay, but this call of the same step has a memory fault.",
}
BLIND_SPOTS: dict[BlindSpotKind, str] = {
    "no tape": "`--light` keeps no tape. `whynan rerun` finds the birth.",
    "other thread": "The birth: another thread was being taped at the time.",
    "lost device": "Anything on the device. `whynan rerun` checks the operands before the kernel runs.",
    "birth out of memory": "The birth: there was not enough memory to replay the step.",
    "birth interrupted": "The birth: a signal cut the diagnosis short.",
    "birth failed": "The birth: the diagnosis failed ({error}).",
    "part out of memory": "The {name}: memory was short.",
    "part interrupted": "The {name}: a signal cut it short.",
    "part failed": "The {name}: {error}.",
    "fixes failed": "Fixes: the search failed ({error}).",
    "some fixes failed": "Some fixes: one kind could not be worked out ({error}).",
    "optimizer's kernel": "Inside the optimizer's own kernel.",
    "other rank": "The birth is on another rank.",
    "python number": "Where that number was computed: it is outside torch.",
    "stream": "Inside the Dataset: its items have no index to fetch again.",
    "other batch": "Inside the Dataset: a second fetch did not give the same batch.",
    "outside torch": "How that value was made: it comes from outside torch, or from before this step.",
    "earlier step": "When it went bad: that was before this step, where no tape reaches.",
    "earlier step for rerun": "When it went bad: that was before this step. `whynan rerun` checks the earlier steps.",
    "way from numpy": "The value's way from that line to torch: the warning is the only evidence that links them.",
    "call failed": "The call at {site} could not be replayed: {error}.",
    "call needs ranks": "The call at {site} could not be replayed: it needs the other ranks.",
    "aliased apply": "On this torch, a call through an alias of a custom Function's `apply` that was taken before the "
    "watch began. If there is one, call `TheFunction.apply` itself.",
    "stale": "A tensor used at {site} has changed since.",
    "severed": "A tensor used at {site} was made where the tape does not reach.",
    "untaped": "The calls {name} were not taped, to save time, and the value may have been made or changed there. "
    "`whynan rerun` tapes them, as `--tape-all` always does.",
    "previous batch": "Whether the weights have a part in it: the previous batch could not be run again.",
    "spike not replayed": "The cause: the spike did not show when the step was run again.",
    "spike on other rank": "The cause: this rank's own loss and gradients were ordinary, so it lies on another rank.",
    "spike across ranks": "The cause: this step needs all ranks, so no experiment could be made on it.",
    "spike after write": (
        "The cause: the previous batch spikes on these weights too, but the script loaded or overwrote weights after "
        "the last update, so either may be to blame."
    ),
    "cut short": "The start of the step: it was too long to keep.",
    "no room for weights": "The weights from before the update: there was no room to copy them.",
    "lost weights": "The weights from before the update. `whynan rerun` keeps them.",
    "unchecked source": "Whether an earlier non-finite value, from {site}{inside}, matters too: memory was short.",
    "cudnn dropout": "The birth: cuDNN keeps the dropout state of this step's {layer} to itself, so the replay drew "
    "other masks than the run. With `torch.backends.cudnn.enabled = False` the step can be replayed.",
}
DIFFERENCES: dict[DifferenceKind, str] = {
    "growth": "The {noun} grew from {then} at step {then_step} to {now} at step {now_step}.",
    "layout": "`{name}` is {now}. In all {healthy} it was {then}.",
    "non-finite": "`{name}` holds {values}. In {earlier} it lay between {low} and {high}.",
    "out of range": "`{name}` reaches {now}. In {earlier} it lay between {low} and {high}.",
    "constant": "`{name}` is {now} throughout. In {earlier} it lay between {low} and {high}.",
    "setting": "The {noun} is {now}. At step {then_step} it was {then}.",
}


ODDITIES = {
    "non-finite": "`{name}` of {which} holds {number}{places}.",
    "zeros": "`{name}` of {which} is {zeros}.",
    "constant": "`{name}` of {which} is {number} throughout.",
}


def of_oddity(oddity: Oddity, sample: Sample) -> str:
    return fill(
        ODDITIES[oddity.kind],
        oddity,
        which=f"sample {sample.position}" if sample.dataset_index is None else f"item {sample.dataset_index}",
        places=places(oddity.bad, oddity.total),
        zeros="all zeros" if oddity.total > 1 else "0",
    )


def of_note(note: Note) -> str:
    return fill(NOTES[note.kind], note)


def of_blind_spot(spot: BlindSpot) -> str:
    return fill(
        BLIND_SPOTS[spot.kind], spot, inside=spot.name and f" in {spot.name}", layer=spot.name or "recurrent layer"
    )


def of_difference(difference: Difference, clock: Clock) -> str:
    return fill(
        DIFFERENCES[difference.kind],
        difference,
        then_step=clock.iteration_at(difference.then_step),
        now_step=clock.iteration_at(difference.now_step),
        noun=difference.name.replace("grad_", "gradient_").replace("_", " "),
        healthy=plural(difference.batches, "healthy batch"),
        earlier=plural(difference.batches, "earlier batch"),
        values=plural(difference.now, "non-finite value") if isinstance(difference.now, int) else "",
    )
