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
from harness import run_python

from whynan import config
from whynan.cli.commands import script as run_script
from whynan.cli.main import COMMANDS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Its recipe is tested below.
WITH_EXAMPLES = [page for page in PAGES if "```python" in page.read_text() and page.name != "check-a-kernel.md"]
FAILING_ON_PURPOSE = {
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
    failure = FAILING_ON_PURPOSE.get(page.name)
    with contextlib.nullcontext() if failure is None else pytest.raises(AssertionError, match=failure):
        runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize(("language", "source", "compiler"), [("rust", "blend.rs", "rustc"), ("c", "blend.c", "cc")])
def test_the_recipe_for_a_kernel_gives_the_verdict_shown(language, source, compiler, tmp_path, monkeypatch):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    page = ROOT / "docs" / "check-a-kernel.md"
    monkeypatch.chdir(tmp_path)
    Path(source).write_text(blocks(page, language)[0])
    (command,) = (block[2:] for block in blocks(page, "console") if block.startswith(f"$ {compiler} "))
    subprocess.run(shlex.split(command), check=True)
    Path("check.py").write_text(blocks(page, "python")[0])

    # In a process of its own, since a second library of the same name would not be loaded.
    run = run_python("check.py", cwd=tmp_path)

    assert run.stderr.endswith(blocks(page, "text")[0])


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
