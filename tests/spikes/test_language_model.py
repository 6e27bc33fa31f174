"""A pretrained language model on real text, whose loss has far less room to jump than a regression's."""

from pydoc_data.topics import topics

import pytest
import torch
from harness import diagnose
from torch.utils.data import DataLoader

pytestmark = pytest.mark.slow
transformers = pytest.importorskip("transformers")
MODEL, LENGTH, BAD_STEP = "distilbert/distilgpt2", 24, 21


def fine_tune(garbles_a_page, raises_the_rate):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).train()
    except OSError:
        pytest.skip(f"{MODEL} cannot be downloaded")
    torch.manual_seed(0)
    model.transformer.wte.requires_grad_(False)
    text = torch.tensor(tokenizer(" ".join(topics["assignment"].split()))["input_ids"])
    pages = [{"input_ids": page} for page in text[: 2 * LENGTH * (BAD_STEP + 3)].split(LENGTH)]
    if garbles_a_page:
        pages[2 * BAD_STEP + 1]["input_ids"] = torch.tensor(tokenizer("\0" * LENGTH)["input_ids"])

    def train():
        optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
        for step, batch in enumerate(DataLoader(pages, batch_size=2)):
            optimizer.param_groups[0]["lr"] = 5e-2 if raises_the_rate and step >= BAD_STEP else 5e-5
            optimizer.zero_grad()
            model(**batch, labels=batch["input_ids"]).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

    return diagnose(train, spikes=True)


def test_a_garbled_page_is_blamed_and_quoted():
    report = fine_tune(garbles_a_page=True, raises_the_rate=False)
    assert (report.cause, report.step) == ("outlier-sample", BAD_STEP)
    assert [(s.dataset_index, s.fields["input_ids"]) for s in report.samples] == [(2 * BAD_STEP + 1, "\0" * LENGTH)]


def test_a_jump_of_the_rate_is_blamed():
    report = fine_tune(garbles_a_page=False, raises_the_rate=True)
    assert (report.cause, report.step, report.onset.reason) == ("bad-update", BAD_STEP, "schedule")
    assert '["lr"] = 5e-2' in report.birth.source
