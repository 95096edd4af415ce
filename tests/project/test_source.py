"""Rules about the source that no linter checks."""

import ast
import collections

from helpers import REPOSITORY


def test_no_two_types_share_a_name():
    homes = collections.defaultdict(list)
    for path in (path for folder in ("mapper", "workers") for path in (REPOSITORY / folder).rglob("*.py")):
        for node in ast.parse(path.read_text()).body:
            name = (
                getattr(node.targets[0], "id", "")
                if isinstance(node, ast.Assign)
                else getattr(node, "name", "")
            )
            if name[:1].isupper() and not name.isupper():
                homes[name].append(path.name)
    assert len(homes) > 100
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}
