"""Rules for the source that no linter checks."""

import ast
import re
from collections import defaultdict
from pathlib import Path

from whynan.describe.fixes import PHRASES

SOURCE = Path(__file__).parents[2] / "src"


def nodes_of_kind(kind, outside=()):
    for path in sorted(SOURCE.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())) if path.name not in outside else ():
            if isinstance(node, kind):
                yield node, f"{path.relative_to(SOURCE).as_posix()}:{node.lineno}"


def test_only_the_watchers_states_write_their_own_fields():
    field_of_a_state = re.compile(
        r"(self\._?)?(watcher(\.(listener|counts|tapes|pending|stretches))?|listener|tapes)\.\w+"
    )
    attributes = list(nodes_of_kind(ast.Attribute, outside=("listener.py",)))
    fields = [(node, place) for node, place in attributes if field_of_a_state.fullmatch(ast.unparse(node))]
    assert len(fields) > 100
    assert [place for node, place in fields if isinstance(node.ctx, ast.Store)] == []


def test_every_phrase_of_a_fix_is_given_the_blanks_of_its_sentence():
    calls = [call for call, _ in nodes_of_kind(ast.Call) if ast.unparse(call.func) == "phrase"]
    used = set()
    for call in calls:
        kinds = [node.value for node in ast.walk(call.args[0]) if getattr(node, "value", None) in list(PHRASES)]
        for kind in kinds:
            assert set(re.findall(r"{(\w+)", PHRASES[kind])) <= {keyword.arg for keyword in call.keywords}, kind
        used.update(kinds)
    assert used == set(PHRASES)


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for node, place in nodes_of_kind(ast.ClassDef):
        places[node.name].append(place)
    shared = [f"{name}: {', '.join(found)}" for name, found in places.items() if len(found) > 1]
    assert not shared, "\n".join(shared)


def test_every_public_class_has_a_docstring():
    public = [(node, place) for node, place in nodes_of_kind(ast.ClassDef) if not node.name.startswith("_")]
    assert public
    bare = [f"{place} {node.name}" for node, place in public if not ast.get_docstring(node)]
    assert not bare, "\n".join(bare)
