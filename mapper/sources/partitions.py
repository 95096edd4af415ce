"""The columns that folders named as `lang=de` give to the files under them."""

import os
import re
from collections.abc import Sequence
from itertools import takewhile
from urllib.parse import unquote

import pyarrow as pa

from ..errors import InputError
from ..fs.interface import AnyPath
from ..fs.paths import absolute
from ..values.features import has_feature

Partition = dict[str, str | None]

_NAME = re.compile(r"([^=]+)=(.*)")
_PLAIN_INT = re.compile(r"0|-?[1-9][0-9]{0,17}")
_NULL = "__HIVE_DEFAULT_PARTITION__"


def is_partition(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def spelt_depth(bases: Sequence[AnyPath]) -> int:
    """How many parts of a file's absolute path the user gave as a place, and not as a partition."""
    paths = [absolute(base).parts for base in dict.fromkeys(bases)]
    depth = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))))
    # A list that spans partitions has the columns that their folder would have.
    if any(is_partition(name) for parts in paths for name in parts[depth : depth + 1]):
        while depth and is_partition(paths[0][depth - 1]):
            depth -= 1
    return depth


def partition_of(file: AnyPath, depth: int) -> Partition:
    if "=" not in (text := str(file)) and (os.path.isabs(text) or "=" not in os.getcwd()):
        return {}
    found = filter(None, map(_NAME.fullmatch, absolute(file).parts[depth:-1]))
    return {unquote(one[1]): None if one[2] == _NULL else unquote(one[2]) for one in found}


def typed(partitions: Sequence[Partition], declared: pa.Schema) -> list[dict[str, pa.Scalar]]:
    """A column is of ints if all its values come back as they are spelt, and otherwise text."""
    types = {}
    for name in dict.fromkeys(name for one in partitions for name in one):
        texts = [text for one in partitions if (text := one.get(name)) is not None]
        types[name] = pa.int64() if texts and all(map(_PLAIN_INT.fullmatch, texts)) else pa.string()
        if name in declared.names and not has_feature(declared.field(name)):
            types[name] = declared.field(name).type
    return [{name: _value(name, one.get(name), type_) for name, type_ in types.items()} for one in partitions]


def _value(name: str, text: str | None, type_: pa.DataType) -> pa.Scalar:
    try:
        return pa.scalar(text, pa.string()).cast(type_)
    except pa.ArrowException:
        raise InputError(f"the folder {name}={text} does not name a {type_}. Correct schema=.") from None
