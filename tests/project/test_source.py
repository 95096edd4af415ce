"""Rules about the source that no linter checks."""

import ast
import collections
import re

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


def test_one_file_has_the_private_names_of_datasets():
    private = (
        r"(?<!self)\._(indices|fingerprint|format_\w+|data)\b|datasets\.(table|arrow_|formatting|finger)"
    )
    paths = (REPOSITORY / "mapper").rglob("*.py")
    assert [path.name for path in paths if re.search(private, path.read_text())] == ["datasets_private.py"]
