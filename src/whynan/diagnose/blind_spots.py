"""What a replay has to admit that it could not see."""

from __future__ import annotations

from collections.abc import Iterator

from whynan.backend import free_memory, torch_compat
from whynan.diagnose.diagnosis import Diagnosis
from whynan.diagnose.facts import BlindSpot, Reason
from whynan.replay.reproducer import Reproduction
from whynan.replay.result import Missing
from whynan.replay.undo_mode import NeedsOtherRanks
from whynan.source.places import place_of
from whynan.support.own_errors import note_swallowed
from whynan.trace.graph import batch_part
from whynan.trace.slicing import Chain


def of_replay(reproduction: Reproduction, chain: Chain | None) -> Iterator[BlindSpot]:
    capture, has_symptom = reproduction.reproducer.capture, reproduction.symptom is not None
    alarm = capture.alarm
    # Once the symptom has shown, it does not matter that tensors which set-up threw away are missing.
    errors = [(site, error) for site, error in reproduction.errors if not (has_symptom and isinstance(error, Missing))]
    if errors and not alarm.symptom.is_crash:
        site, error = errors[0]
        yield BlindSpot("call needs ranks" if isinstance(error, NeedsOtherRanks) else "call failed", "", site, error)
        if torch_compat.IS_APPLY_NATIVE and "does not require grad" in str(error):
            yield BlindSpot("aliased apply")
    if reproduction.stale:
        yield BlindSpot("stale", site=reproduction.stale[0])
    if reproduction.severed and not has_symptom:
        yield BlindSpot("severed", site=next(iter(reproduction.severed.values())))
    if alarm.tape.cut_short:
        yield BlindSpot("cut short")
    if alarm.has_lost_weights and alarm.snapshot is None and not alarm.had_no_room:
        yield BlindSpot("lost weights")
    if chain is not None and (earlier := chain.unchecked_source) is not None:
        yield BlindSpot("unchecked source", capture.names.of(earlier.where.module) or "", earlier.where.site)


def with_untaped(diagnosis: Diagnosis, unseen: list[BlindSpot]) -> list[BlindSpot]:
    """If the value, or the operand that is to blame, came from outside the tape, which leaves some stretches out."""
    leaf, untaped = diagnosis.upstream.trail.leaf, diagnosis.capture.untaped
    is_from_outside = diagnosis.blame.birth is None or diagnosis.blame.arrived is not None
    is_from_outside |= (
        diagnosis.cause == "inf-arithmetic" and diagnosis.chain is not None and diagnosis.chain.end == "leaf"
    )
    if leaf is not None and leaf.sought != "value" and leaf.value.memory.held is not None:
        is_from_outside |= batch_part(leaf.value) is None
    if diagnosis.spike is not None:
        # A loader's batch is known, whatever ran untaped before it.
        batch = diagnosis.details.batch
        is_in_batch = diagnosis.cause in ("outlier-sample", "near-singularity")
        is_from_outside &= is_in_batch and batch is not None and batch.loader is None
    reason = diagnosis.blame.reason
    is_in_numpy = isinstance(reason, Reason) and bool(reason.numpy_warning) and not reason.is_old_warning
    if not (untaped and is_from_outside) or diagnosis.cause == "ragged-batch" or is_in_numpy:
        return unseen
    ends = [[f"{(place := place_of(site)).file}:{place.line}" for site in lines if site] for lines in untaped]
    spans = dict.fromkeys(f"from {e[0]} to {e[-1]}" if e[0] != e[-1] else f"at {e[0]}" for e in ends if e)
    # Those would say that the value comes from outside torch, or from an earlier step, which is not known.
    guesses = ("outside torch", "earlier step", "earlier step for rerun")
    return [*(spot for spot in unseen if spot.kind not in guesses), BlindSpot("untaped", " and ".join(spans))]


def of_failure(error: Exception, part: str = "") -> BlindSpot:
    """For the error being handled, in one part of a diagnosis or in the whole. The tensors in its frames are freed."""
    note_swallowed()
    free_memory.release(error)
    if free_memory.is_out_of_memory(error):
        return BlindSpot("part out of memory" if part else "birth out of memory", part)
    if isinstance(error, TimeoutError):
        return BlindSpot("part interrupted" if part else "birth interrupted", part)
    return BlindSpot("part failed" if part else "birth failed", part, error=error.with_traceback(None))
