"""Judge a CSV column's type from all its cells. What a number would not give back stays text."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...values.casts import Inexact, cast
from ...values.resolve import MAX_EXACT_INT_IN_FLOAT
from .cells import bytes_of, is_filled, outer_bytes
from .file import count_newlines

# No leading zero and no plus sign: `00123` and `+4930123` are codes.
_WHOLE = r"-?(0|[1-9]\d*)"
_EXPONENT = r"([eE][-+]?\d+)?"
_SPECIAL = r"(?i:nan|[-+]?inf(inity)?)"
_PATTERNS = {
    "bool": "(?i:true|false)",
    "int": _WHOLE,
    "point": rf"({_WHOLE}(\.\d*)?|-?\.\d+){_EXPONENT}|{_SPECIAL}",
    "grouped": rf"({_WHOLE}|-?[1-9]\d{{0,2}}(,\d{{3}})+)(\.\d+)?",
    "comma": rf"({_WHOLE}|-?[1-9]\d{{0,2}}([. \x{{a0}}\x{{202f}}]\d{{3}})+)(,\d+)?{_EXPONENT}|{_SPECIAL}",
}
MAX_STRAY_CELLS = 10
SAFE_DIGITS = 15
"""A float holds any integer of so many."""
_GAPS = pa.array(["", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "<NA>", r"\N"])
"""Null among numbers. Among text they are text."""


def _values(cells: pa.Array) -> pa.Array:
    firsts, lasts = outer_bytes(cells)
    # Then none is padded, and none is a gap.
    is_bare = (firsts > ord(" ")) & (firsts < 128) & (lasts >= ord("0")) & (lasts <= ord("9"))
    if np.count_nonzero(is_bare & is_filled(cells)) == len(cells) - cells.null_count:
        return cells
    is_gap = pc.is_in(trimmed := pc.utf8_trim_whitespace(cells), _GAPS)
    return pc.if_else(is_gap, None, trimmed) if is_gap.true_count else trimmed


def _as_lines(values: pa.Array) -> pa.Array:
    """One text, since a pattern costs several times as much for each text as for each of a number's digits."""
    return pc.binary_join(pa.ListArray.from_arrays([0, len(values)], values), "\n")


def _has(text: pa.Array, pattern: str) -> bool:
    return bool(pc.match_substring_regex(text, pattern).true_count)


def _readings_of(text: pa.Array, count: int, readings: set[str]) -> set[str]:
    """Those that fit all of `count` values."""

    def fits(name: str) -> bool:
        return _has(text, rf"^({_PATTERNS[name]})(\n({_PATTERNS[name]}))*$")

    if count_newlines(bytes_of(text)) >= count:
        return set()
    return readings - {"bool"} if "int" in readings and fits("int") else set(filter(fits, readings - {"int"}))


def _matches(values: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(values, f"^({pattern})$")


def _normalised(values: pa.Array, reading: str) -> pa.Array:
    """With a decimal point, and no separators of thousands."""
    if reading == "comma":
        return pc.replace_substring(pc.replace_substring_regex(values, r"[. \x{a0}\x{202f}]", ""), ",", ".")
    return pc.replace_substring(values, ",", "") if reading == "grouped" else values


def _fits(values: pa.Array, type_: pa.DataType) -> bool:
    try:
        values.cast(type_)
    except pa.ArrowInvalid:
        return False
    return True


class ColumnJudge:
    def __init__(self, allows_decimal_comma: bool) -> None:
        self._readings = set(_PATTERNS)
        self._allows_decimal_comma = allows_decimal_comma
        self._int_types = [pa.int64(), pa.uint64()]
        self._has_value = self.has_text = self._has_both_marks = False
        self._numbers = self._others = 0
        self._first_other: tuple[int, str] | None = None
        self.example: tuple[int, str] | None = None
        """The line and the first value that a point and a comma would read differently."""

    def see(self, cells: pa.Array, lines: pa.Array) -> None:
        self.has_text |= cells.null_count < len(cells)
        if self._others > MAX_STRAY_CELLS and not self._readings:
            return
        all_values = _values(cells)
        if not len(values := all_values.drop_null()):
            return
        self._has_value = True
        text = _as_lines(values) if self._readings else None
        self._readings = self._readings and _readings_of(text, len(values), self._readings)
        self._count_numbers(all_values, lines)
        if self._readings and self._readings <= {"grouped", "comma"}:
            self._has_both_marks |= pc.any(_matches(values, r".*(,.*\.|\..*,).*")).as_py()
        if "int" in self._readings and pc.max(pc.binary_length(values)).as_py() <= SAFE_DIGITS:
            if ord("-") in bytes_of(text).tobytes():
                self._int_types = [
                    type_ for type_ in self._int_types if type_ == pa.int64() or _fits(values, type_)
                ]
            return
        if "int" in self._readings:
            self._int_types = [type_ for type_ in self._int_types if _fits(values, type_)]
        for name in self._readings & {"point", "comma", "grouped"}:
            if not _floats_hold(_normalised(text, name)):
                self._readings.remove(name)
        if self.example is None and self._readings - {"grouped"} == {"point", "comma"}:
            index = pc.index(pc.match_substring(all_values, "."), True).as_py()
            self.example = (lines[index].as_py(), all_values[index].as_py()) if index >= 0 else None

    def _count_numbers(self, values: pa.Array, lines: pa.Array) -> None:
        if self._readings:
            self._numbers += len(values) - values.null_count
            return
        is_number = _matches(values, r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?")
        self._numbers += is_number.true_count
        self._others += is_number.false_count
        if self._first_other is None and is_number.false_count:
            index = pc.index(is_number, False).as_py()
            self._first_other = (lines[index].as_py(), values[index].as_py())

    @property
    def stray_text(self) -> tuple[int, str] | None:
        """The line and value of a cell, such as a total's label, that alone keeps numbers from being numbers."""
        return (
            self._first_other
            if self._others <= MAX_STRAY_CELLS and self._numbers > 2 * self._others
            else None
        )

    @property
    def _reading(self) -> str | None:
        """Outside a file of semicolons, `1,234` and `3,14` may as well be thousands or lists."""
        if not self._has_value:
            return None
        trusted = ["bool", "int", "point", *["comma"] * self._allows_decimal_comma]
        trusted += ["grouped", "comma"] * self._has_both_marks
        return next((name for name in trusted if name in self._readings), None)

    @property
    def has_decimal_commas(self) -> bool:
        return self._reading == "comma"

    @property
    def has_doubtful_commas(self) -> bool:
        return self._has_value and bool(self._readings) and self._reading is None

    @property
    def is_ambiguous(self) -> bool:
        """Its only dots stand before three digits, as in `1.234`."""
        return self.example is not None and {"point", "comma"} <= self._readings

    @property
    def type(self) -> pa.DataType:
        if self._reading == "int" and self._int_types:
            return self._int_types[0]
        if self._reading in (None, "int"):
            return pa.string() if self.has_text else pa.null()
        return pa.bool_() if self._reading == "bool" else pa.float64()

    def convert(self, cells: pa.Array, type_: pa.DataType) -> pa.Array:
        """Raises `Inexact` if a cell is not of a declared type."""
        if pa.types.is_null(type_) and cells.null_count == len(cells):
            return pa.nulls(len(cells))
        try:
            return cast(cells, type_)
        except Inexact:
            values = _values(cells)
        if reading := self._reading or (min(self._readings) if len(self._readings) == 1 else None):
            values = _normalised(values, reading)
        try:
            if pa.types.is_floating(type_) or (pa.types.is_integer(type_) and self.type == pa.float64()):
                return cast(values.cast(pa.float64()), type_)
            return values.cast(type_)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise Inexact from error


def _floats_hold(lines: pa.Array) -> bool:
    """Not a long id, and not a hexadecimal one such as `12e4567` that would overflow."""
    if not _has(lines, r"(?m)^-?\d{16,}$|[eE][-+]?\d{3}"):
        return True
    values = pc.split_pattern(lines, "\n").values
    risky = values.filter(_matches(values, r"-?\d{16,}|.*[eE][-+]?\d{3,}")).to_pylist()
    return all(_float_holds(text) for text in risky)


def _float_holds(text: str) -> bool:
    if text.lstrip("-").isdigit():
        return len(text) < 20 and abs(int(text)) <= MAX_EXACT_INT_IN_FLOAT
    return 0 < abs(float(text)) < float("inf") or not float(text.lower().partition("e")[0])
