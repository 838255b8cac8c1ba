"""A class's name says which class it is, in a traceback, a search or a conversation."""

import ast
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_no_two_classes_share_a_name():
    places = defaultdict(set)
    # A set of real paths, since opserve/ links to the other two folders.
    files = {
        path.resolve() for top in ("opserve", "runtime", "service") for path in (ROOT / top).rglob("*.py")
    }
    for path in files:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                places[node.name].add(f"{path.relative_to(ROOT.resolve())}:{node.lineno}")
    assert "OpserveError" in places
    assert {name: sorted(found) for name, found in places.items() if len(found) > 1} == {}
