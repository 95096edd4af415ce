"""The one rule for files that are found, in a folder or by a pattern, and not named one by one.

Such a file is data, or it is plainly none, or it is left out with a warning.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ..fs.interface import AnyPath
from ..fs.paths import fs_of
from ..messages import some_of
from ..warning import warn
from .formats import arrow, parquet
from .names import MEDIA_KINDS, format_by_name, is_bookkeeping, is_document, kind_by_name
from .partitions import is_partition

_UNREAD_DATA = re.compile(
    r".*\.(orc|avro|xlsx?|ods|tfrecords?|gz|bz2|xz|zst|zip|(arrow|parquet|csv|tsv|jsonl?)\..*)", re.IGNORECASE
)
_NO_USUAL_ENDING = re.compile(r"[^.]*|.*\.(c?\d+|snappy|bin|dat|data)")
_LATER_WORK = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")


def is_hidden(name: str) -> bool:
    return name.startswith((".", "_")) and not is_partition(name)


def is_binary_table(path: AnyPath) -> bool:
    if not fs_of(path).can_peek or kind_by_name(path.name) in MEDIA_KINDS:
        return False
    try:
        with fs_of(path).by_offset(str(path)) as (read, _):
            return read(6, 0).startswith((arrow.FILE_MAGIC, arrow.STREAM_MAGIC, parquet.MAGIC))
    except OSError:
        return False


def may_be_data(path: AnyPath) -> bool:
    name = path.name
    if is_bookkeeping(name) or name.startswith(("_metadata", "_common_metadata")):
        return False
    return bool(format_by_name(name) or (_NO_USUAL_ENDING.fullmatch(name) and is_binary_table(path)))


@dataclass
class Sieve:
    is_format_given: bool
    left_out: dict[str, list[AnyPath]] = field(default_factory=dict)
    """By the reason."""

    def leave_out(self, reason: str, paths: Iterable[AnyPath]) -> None:
        for path in paths:
            self.left_out.setdefault(reason, []).append(path)

    def data_among(
        self, files: Sequence[AnyPath], *, by_pattern: bool, wants_hidden: bool = False
    ) -> list[AnyPath]:
        """A pattern says more of what is wanted than a folder does, so it also takes files of unusual names."""
        named, others = [], []
        for file in files:
            if is_bookkeeping(file.name):
                continue
            if is_hidden(file.name) and not wants_hidden:
                self.leave_out("a name that starts with '.' or '_' is hidden", filter(may_be_data, [file]))
            elif _LATER_WORK.fullmatch(file.name) and (file.parent / "dataset_info.json").exists():
                self.leave_out("`datasets` made that of the other files", [file])
            elif format_by_name(file.name):
                named.append(file)
            elif not is_document(file.name):
                others.append(file)
        if by_pattern or not named:
            tables = (
                one
                for one in others
                if (by_pattern or _NO_USUAL_ENDING.fullmatch(one.name)) and is_binary_table(one)
            )
            named += others if self.is_format_given else tables
        taken = set(named)
        unread = (
            one
            for one in others
            if one not in taken and (_UNREAD_DATA.fullmatch(one.name) or may_be_data(one))
        )
        self.leave_out("the name gives no format that is read here", unread)
        return [file for file in files if file in taken]

    def warn(self) -> None:
        for reason, paths in self.left_out.items():
            warn(f"left out {some_of(paths)}: {reason}. To choose for yourself, give a list of paths.")
        self.left_out.clear()
