# ruff: noqa: F811
"""The pages that real runs leave, read and copied from in a browser."""

import re
import shutil
import subprocess
import textwrap
from pathlib import Path

import pytest
from harness import diagnose_script, run_whynan
from page_browser import OPEN_ALL, OVERHANG, browser, show  # noqa: F401

from whynan.records import Fix, Report
from whynan.report import page, terminal
from whynan.source.patch import Patch, PatchedFile
from whynan.source.text_file import TextFile

CASES = Path(__file__).parents[1] / "cases"
CLIPBOARD = {"permissions": ["clipboard-read", "clipboard-write"]}
# Of the screen's own headings and pointers.
SCREEN_ONLY = {"came", "from", "full", "more", "ran", "yet"}


def run_case(name, folder):
    """The stored page, and the screen."""
    shutil.copytree(CASES / name, folder, dirs_exist_ok=True)
    assert run_whynan("train.py", cwd=folder).returncode == 3
    (stored,) = folder.glob(".whynan/*/report.html")
    return stored.read_text(encoding="utf-8"), run_whynan("show", cwd=folder).stdout


def words_in(text):
    # The screen cuts long code short.
    return set(re.findall(r"\w+", re.sub(r"\w*\.\.\.", "", text).lower()))


def open_on_a_phone(show, document, screen):
    tab = show(document, width=360, **CLIPBOARD)
    tab.evaluate(OPEN_ALL)
    assert tab.evaluate(OVERHANG) == 0
    assert words_in(screen) - words_in(tab.inner_text("body")) <= SCREEN_ONLY
    assert screen.rstrip().endswith("Next: " + tab.text_content("header .copyable code"))
    return tab


def copied(tab, fix=None):
    button = (fix or tab).locator(".patch button").first
    button.click()
    button.get_by_text("Copied").wait_for()
    return tab.evaluate("navigator.clipboard.readText()")


def git_apply(text, folder):
    subprocess.run(["git", "apply"], input=text.encode(), cwd=folder, check=True)


def test_a_rate_that_was_too_high_gets_the_cures_of_a_divergence_and_patches_that_apply(show, tmp_path):
    tab = open_on_a_phone(show, *run_case("field/first-update-too-large", tmp_path))

    assert tab.inner_text("header a[href='#cause']") == "Divergence"
    assert not re.search(r"bfloat16\b", tab.inner_text("body"))
    assert copied(tab) == run_whynan("fix", cwd=tmp_path).stdout
    of_two_edits = tab.locator("#fixes li:has-text('warm_up')")
    patch, command = copied(tab, of_two_edits), of_two_edits.locator(".command").inner_text()
    assert patch == run_whynan(*command.split()[1:], cwd=tmp_path).stdout
    git_apply(patch, tmp_path)
    assert "    optimizer.step()\n    warm_up.step()\n" in (tmp_path / "train.py").read_text()


def test_two_optimizers_give_one_count_and_no_healthy_term_spreads(show, tmp_path):
    tab = open_on_a_phone(show, *run_case("core/wgan-gp-ring", tmp_path))

    # 16 with torch 2.13. Other releases draw other random numbers.
    step = re.match(r"Step (\d+) ", tab.inner_text("h1"))[1]
    assert set(tab.locator(".curve text:has-text('fault')").all_text_contents()) == {f"fault at step {step}"}
    assert tab.inner_text("#history tr.guilty th") == f"{step} fault"
    assert tab.locator(".spreads mark").all_inner_texts() == ["grads.square()", "critic(points)"]
    assert "in layer 0 (Linear)" in tab.locator(".spreads").last.inner_text()
    assert re.findall(r"in layer \d \(\w+\)", tab.inner_text(".origin")) == ["in layer 4 (Dropout)"]


def test_the_verdict_names_the_key_and_the_checkpoint(show, tmp_path):
    tab = open_on_a_phone(show, *run_case("projects/check-overwrites-checkpoints", tmp_path))

    assert "decay_rate = 10.0 at job.toml:4" in tab.inner_text("header")
    assert "out/step-00200.pt" in tab.inner_text("header")
    assert tab.inner_text("#resume tr:has(b) code") == "out/step-00200.pt"


def test_an_assignment_is_quoted_whole_and_underlined_at_its_value(tmp_path):
    script = """
        import torch
        net = torch.nn.Linear(3, 1)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        scale = torch.ones(3)
        scale[1] = 0
        fit = net(torch.ones(3)).sum()
        penalty = (net.weight / scale).abs().sum()
        loss = fit + penalty
        loss.backward()
        optimizer.step()
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))

    report = diagnose_script(tmp_path / "train.py", fix_seconds=0)

    assert "scale[1] = 0 " in terminal.as_text(report)
    assert "scale[1] = <mark>0</mark>" in page.render(report)
    assert "loss = fit + <mark>penalty</mark>" in page.render(report)


def page_with_patch(folder, name, stored):
    """For a fix that makes `rate` 2."""
    (folder / name).write_bytes(stored)
    file = TextFile(name, PatchedFile.read(folder / name).text)
    line = file.text.split("\n").index("rate = 1") + 1
    edits = (file.edit(line, 7, "1", "2"),)
    fix = Fix(summary="double it", edits=edits, diff="\n".join(file.changed_lines(edits)), reach="training")
    return page.render(Report(fixes=(fix,)), files=Patch(folder, False))


AWKWARD_FILES = {
    "blank lines and tabs": b"if x:\n\ty = '<&>'  \n\nrate = 1\n\n\n",
    "carriage returns": b"a = 0\r\n\r\nrate = 1\r\nb = 0\r\n",
    "no last line end": "# Größe\nrate = 1".encode(),
    "byte order mark": b"\xef\xbb\xbf" + b"a = 0\n" * 4 + b"rate = 1\n",
}


@pytest.mark.parametrize("stored", AWKWARD_FILES.values(), ids=AWKWARD_FILES)
def test_a_copied_patch_fits_the_bytes_of_its_file(show, tmp_path, stored):
    tab = show(page_with_patch(tmp_path, "my job.py", stored), **CLIPBOARD)

    git_apply(copied(tab), tmp_path)

    assert (tmp_path / "my job.py").read_bytes() == stored.replace(b"rate = 1", b"rate = 2")


def test_so_does_one_copied_without_the_clipboard_api(show, tmp_path):
    stored = AWKWARD_FILES["carriage returns"]
    tab = show(page_with_patch(tmp_path, "job.py", stored), **CLIPBOARD)
    tab.evaluate("navigator.clipboard.writeText('')")
    tab.evaluate("navigator.clipboard.writeText = undefined")

    git_apply(copied(tab), tmp_path)

    assert (tmp_path / "job.py").read_bytes() == stored.replace(b"rate = 1", b"rate = 2")


def test_without_scripts_the_selected_patch_applies(show, tmp_path):
    tab = show(page_with_patch(tmp_path, "job.py", b"a = 0\n\nrate = 1\nb = 0\n"), java_script_enabled=False)

    tab.click(".patch pre")
    git_apply(tab.evaluate("getSelection().toString()"), tmp_path)

    assert (tmp_path / "job.py").read_text() == "a = 0\n\nrate = 2\nb = 0\n"


@pytest.mark.parametrize(
    ("name", "above"),
    [
        ("job.py", b"password = 'hunter22'\n"),
        ("job.cfg", b"api_key = hunter22\n"),
        ("job.py", "# hunter22\u202e\n".encode()),
        ("job.py", b"# coding: latin-1\n# hunter22 \xe9\n"),
    ],
)
def test_no_patch_is_offered_that_would_show_a_secret_or_not_fit(tmp_path, name, above):
    document = page_with_patch(tmp_path, name, above + b"rate = 1\n")

    assert "copyable patch" not in document and "hunter22" not in document
    assert "+ rate = 2" in document and "prints the patch" in document
