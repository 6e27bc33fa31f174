"""Every kind of fact has a sentence, and the sentence says what the fact holds."""

import math
import sys
from typing import get_args

import pytest
import torch

from whynan.backend.module_names import Names
from whynan.capture.clock import Clock
from whynan.describe import fixes, reasons, remarks, stops, symptoms
from whynan.diagnose import facts
from whynan.diagnose.diagnosis import Blame, Diagnosis, Upstream
from whynan.diagnose.facts import BlindSpot, Difference, Note, RaggedItems, Reason, Sighting
from whynan.fixes.phrases import PhraseKind
from whynan.fixes.trials import TrialKind
from whynan.records import SymptomKind
from whynan.trace.graph import Where
from whynan.trace.trail import Flush, HopKind


def here():
    frame = sys._getframe(1)
    return frame.f_code, frame.f_lasti


def worded(reason, cause="unknown", upstream=None):
    return reasons.summary_and_detail(
        Diagnosis(None, Blame(Where(), cause, reason), cause, upstream=upstream or Upstream())
    )


@pytest.mark.parametrize(
    ("kinds", "sentences"),
    [
        (facts.ReasonKind, reasons.REASONS),
        (facts.SightingKind, stops.SIGHTINGS),
        (HopKind, stops.HOPS),
        (facts.NoteKind, remarks.NOTES),
        (facts.BlindSpotKind, remarks.BLIND_SPOTS),
        (facts.DifferenceKind, remarks.DIFFERENCES),
        (SymptomKind, symptoms.SYMPTOMS),
        (PhraseKind, fixes.PHRASES),
        (TrialKind, fixes.TRIAL_ENDINGS),
    ],
)
def test_the_kinds_and_the_sentences_are_the_same_set(kinds, sentences):
    assert set(get_args(kinds)) == set(sentences)


def test_no_sentence_has_a_blank_that_its_fact_cannot_fill():
    texts = [text for kind in reasons.REASONS for text in worded(Reason(kind))]
    texts += [stops.trail_of([Sighting(kind, here())], Names([]))[0].seen for kind in stops.SIGHTINGS if kind != "hop"]
    texts += [remarks.of_note(Note(kind)) for kind in remarks.NOTES]
    texts += [remarks.of_blind_spot(BlindSpot(kind)) for kind in remarks.BLIND_SPOTS]
    texts += [remarks.of_difference(Difference(kind, "x", 1.0), Clock(0, ())) for kind in remarks.DIFFERENCES]
    assert not [text for text in texts if "{" in text]


def test_a_users_text_is_not_read_as_a_template():
    summary, detail = worded(Reason("state", "block{0}.{name}", math.inf, 2, 6))
    assert summary == "block{0}.{name} was already bad"
    assert detail == "`block{0}.{name}` holds inf in 2 of 6 places before it is used."
    spot = BlindSpot("call failed", site=here(), error=KeyError("{site}"))
    assert remarks.of_blind_spot(spot).endswith("could not be replayed: KeyError: '{site}'.")


def test_a_checkpoint_is_named_by_its_file_and_key():
    reason = Reason("checkpoint", "fc.weight", math.nan, 1, 8, file="/runs/last.pt", key="net.fc.weight")
    assert worded(reason)[1] == (
        "`fc.weight` holds NaN in 1 of 8 places before it is used. "
        "It was so in `last.pt`, under the key `net.fc.weight`."
    )


def test_an_underflow_upstream_adds_the_number_that_was_lost():
    upstream = Upstream(underflow=Flush(1e-9, torch.float16, is_constant=True))
    detail = worded(Reason("undefined", "logdet"), "underflow", upstream)[1]
    assert detail.endswith("It would be 1e-09, which rounds to 0 in float16.")


def test_ragged_items_are_set_against_an_item_of_the_usual_shape():
    ragged = RaggedItems("batch[0]", [7, 8, 9], [(2, 5), (2, 4), None], [0, 2], ["batch[1]"])
    assert worded(ragged)[1] == (
        "`batch[0]` cannot be stacked: item 7 has shape [2, 5]; item 9 has no such field, "
        "while item 8 has shape [2, 4]. Also ragged: `batch[1]`."
    )


def test_a_line_is_listed_once_and_an_origin_wins_it():
    site = here()
    sightings = [Sighting("holds", site, number=1.0), Sighting("writes", site, "origin", number=2.0)]
    (stop,) = stops.trail_of([*sightings, Sighting("holds", None, "origin")], Names([]))
    assert (stop.seen, stop.role) == ("writes 2", "origin")
