"""A name means the variable that Python would take it for."""

import ast
import runpy

import pytest
from harness import write_script

from whynan.source import computations, scopes, syntax
from whynan.source.settings.project import Project
from whynan.source.user_file import script_at

START = "import sys\ndef use(_):\n    frame = sys._getframe(1)\n    sites.append((frame.f_code, frame.f_lasti))\n"
SOLE_VALUES = {
    "x = 1\nuse(x)": "1",
    "x: int = 1\nuse(x)": "1",
    "y, x = 1, 2\nuse(x)": "2",
    "x, y = divmod(1, 2)\nuse(x)": None,
    "*y, x = 1, 2, 3\nuse(x)": None,
    "x = 1\nx += 1\nuse(x)": None,
    "x = 1\nfor x in (2,): pass\nuse(x)": None,
    "x = 1\nimport os as x\nuse(x)": None,
    "x = 1\n[x for x in (2,)]\nuse(x)": "1",
    "x = 1\n[use(x) for x in (2,)]": None,
    "x = 1\ndef f():\n    use(x)\nf()": "1",
    "x = 1\ndef f(x):\n    use(x)\nf(2)": None,
    "x = 1\ndef f():\n    x = 2\n    use(x)\nf()": "2",
    "x = 1\ndef f():\n    x = 2\nuse(x)": "1",
    "x = 1\ndef f():\n    global x\n    x = 2\nuse(x)": None,
    "def f():\n    x = 1\n    def g():\n        nonlocal x\n        x = 2\n    use(x)\nf()": None,
    "def f():\n    x = 1\n    (lambda: use(x))()\nf()": "1",
    "x = 1\nclass A:\n    x = 2\n    def f(self):\n        use(x)\nA().f()": "1",
    "def f():\n    x = 2\nglobals()['x'] = 1\nuse(x)": None,
}


@pytest.mark.parametrize(("source", "expected"), SOLE_VALUES.items())
def test_the_sole_value_of_a_variable(source, expected, tmp_path):
    (site,) = runpy.run_path(str(write_script(tmp_path, START + source)), {"sites": []})["sites"]
    value = scopes.sole_value(site, syntax.node_at(site).args[0])
    assert (value and ast.unparse(value)) == expected


COMPUTING_LINES = {
    "x = abs(1)\nuse(x)": ["abs(1)"],
    "x = abs(1)\nfor x in sorted([2]):\n    use(x)": ["sorted([2])"],
    "x = abs(1)\nfor x in range(1):\n    use(x)": [],
    "x = abs(1)\nfor x, y in zip([2], [3]):\n    use(x)": [],
    "for x in sorted([2]):\n    x = abs(1)\n    use(x)": ["abs(1)"],
    "for x in sorted([2]):\n    for x in list([3]):\n        use(x)": ["list([3])"],
}


@pytest.mark.parametrize(("source", "expected"), COMPUTING_LINES.items())
def test_a_loop_overrides_what_its_variable_was_given_before(source, expected, tmp_path):
    (site,) = runpy.run_path(str(write_script(tmp_path, START + source)), {"sites": []})["sites"]
    found = computations.behind(Project([site]), script_at(site), syntax.node_at(site).args[0])
    assert [ast.unparse(step.node) for step in found] == expected
