"""The manual's examples run, its commands parse, and its links lead somewhere."""

import argparse
import contextlib
import re
import runpy
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from whynan import config
from whynan.cli.commands import script as run_script
from whynan.cli.main import COMMANDS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_EXAMPLES = [page for page in PAGES if "```python" in page.read_text()]
FAILING_ON_PURPOSE = {
    "check-a-kernel.md": "reads past the end of operand 0, up to 12 bytes",
    "share-an-incident.md": "the result is not finite",
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
@pytest.mark.filterwarnings("ignore")
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "examples.py"
    script.write_text("\n".join(blocks(page, "python")))
    for library in re.findall(r"integrations\.(\w+)", script.read_text()):
        pytest.importorskip(library)
    if "smooth.so" in script.read_text():
        build_faulty_smoothing(tmp_path)
    failure = FAILING_ON_PURPOSE.get(page.name)
    with contextlib.nullcontext() if failure is None else pytest.raises(AssertionError, match=failure):
        runpy.run_path(str(script), run_name="__main__")


def build_faulty_smoothing(folder):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    loop = "for (int i = 0; i < n; i++) y[i] = (x[i] + x[i + 1] + x[i + 2] + x[i + 3]) / 4;"
    (folder / "smooth.c").write_text(f"void smooth(const float *x, float *y, int n) {{ {loop} }}")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "smooth.so", "smooth.c"], cwd=folder, check=True)


class Parsed(Exception):
    pass


class OnlyParses(argparse.ArgumentParser):
    def parse_args(self, words):
        raise Parsed(super().parse_args(words))


def test_every_command_line_parses():
    lines = [line for page in PAGES for block in blocks(page, "console") for line in block.splitlines()]
    lines = [line.removeprefix("$ ") for line in lines if re.match(r"(\$ )?whynan [^[]*$", line)]
    commands = [shlex.split(line, comments=True)[1:] for line in lines]
    assert len(commands) > 10
    for words in commands:
        command = COMMANDS[words.pop(0)][0] if words[0] in COMMANDS else run_script
        with pytest.raises(Parsed):
            command(OnlyParses(), words[: words.index(">")] if ">" in words else words)


def test_the_reference_has_every_command_and_setting():
    text = (ROOT / "docs" / "reference.md").read_text()
    assert [name for name in COMMANDS if f"`whynan {name}" not in text] == []
    assert [name for name in config.Settings().as_variables() if name not in text] == []


def test_the_readme_leads_to_every_page():
    text = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name}" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
