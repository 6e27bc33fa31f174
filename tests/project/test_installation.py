"""Installed away from the checkout, whynan has all its files."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ENVIRONMENT

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def commit_working_tree(repository):
    """pip installs a commit, so make one elsewhere of all that `git add --all` would take from the checkout."""
    subprocess.run(["git", "init", "-q", repository], check=True)
    git = ["git", "--git-dir", repository / ".git", "--work-tree", ROOT]
    subprocess.run([*git, "add", "--all"], cwd=ROOT, check=True)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    subprocess.run([*git, *author, "commit", "-q", "--no-verify", "-m", "Working tree"], cwd=ROOT, check=True)
    return repository


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_works_from_an_installed_copy(source, tmp_path):
    def pip(*arguments):
        subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), "-q", "--no-deps"], check=True)

    if source == "wheel":
        pip("wheel", ROOT, "-w", tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
    elif shutil.which("git") and (ROOT / ".git").exists():
        requirement = f"git+{commit_working_tree(tmp_path / 'repository').as_uri()}"
    else:
        pytest.skip("not a git checkout")
    target = tmp_path / "site-packages"
    pip("install", requirement, "--target", target)
    code = f"import whynan.cli.main as m; assert m.__file__.startswith({str(target)!r}); exit(m.main(['demo']))"
    environment = {**os.environ, **ENVIRONMENT, "PYTHONPATH": str(target)}
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert "train.py:47" in done.stderr
    assert list(tmp_path.glob(".whynan/*/report.html"))
