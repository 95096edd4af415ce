"""Bytecode as steps that mean the same in every Python, and which step takes a value off the stack."""

import dis
import functools
from types import CodeType
from typing import Any, NamedTuple

_SKIPPED = {"EXTENDED_ARG", "NOP", "NOT_TAKEN", "RESUME"}
_JOINED = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
_CALLS = {"CALL", "CALL_FUNCTION", "CALL_METHOD", "CALL_KW", "CALL_FUNCTION_KW"}
_ONLY_PUSH = {
    *("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLOSURE"),
    *("LOAD_COMMON_CONSTANT", "PUSH_NULL"),
}
_REORDER = ("COPY", "SWAP", "DUP_TOP", "ROT_")


class Operation(NamedTuple):
    name: str
    value: Any
    effect: int
    """On the height of the stack."""
    keywords: tuple[str, ...] = ()
    """Of a `CALL`, whose `value` counts them and the other arguments."""
    is_jump: bool = False
    is_meeting: bool = False
    """Whether a jump leads here, so that the stack may have been filled by other steps than those before."""


@functools.lru_cache(maxsize=4096)
def operations_of(code: CodeType) -> list[Operation]:
    found: list[Operation] = []
    keywords: tuple[str, ...] = ()
    owed, is_meeting = 0, False
    for one in dis.get_instructions(code):
        count, is_meeting = len(found), is_meeting or one.is_jump_target
        name = one.opname.replace("_BORROW", "").replace("FAST_CHECK", "FAST")
        effect = 0 if name in _SKIPPED else dis.stack_effect(one.opcode, one.arg)
        if name in _JOINED:
            pairs = zip(_JOINED[name], one.argval, strict=True)
            found += [Operation(part, value, 1 if part == "LOAD_FAST" else -1) for part, value in pairs]
        elif name == "KW_NAMES":
            keywords = code.co_consts[one.arg or 0]
        elif name == "PRECALL":
            owed = effect
        elif name in _CALLS:
            if name.endswith("_KW"):
                names = found.pop()
                keywords, owed, count, is_meeting = names.value, 1, count - 1, names.is_meeting
            found.append(Operation("CALL", one.arg, effect + owed, keywords))
            keywords, owed = (), 0
        elif name not in _SKIPPED:
            is_jump = one.opcode in dis.hasjrel or one.opcode in dis.hasjabs
            found.append(Operation(name, one.argval, effect, is_jump=is_jump))
        if is_meeting and len(found) > count:
            found[count], is_meeting = found[count]._replace(is_meeting=True), False
    return found


def taker_of(steps: list[Operation], index: int) -> tuple[int, int] | None:
    """The step that takes what `steps[index]` left on top, and how many values then lie above that."""
    above = 0
    for later in range(index + 1, len(steps)):
        step = steps[later]
        if step.name.startswith(_REORDER):
            return None
        is_push = step.name in _ONLY_PUSH or (step.name.startswith("BUILD_") and step.effect == 1)
        if (not above and not is_push) or above + step.effect <= 0:
            return later, above
        if step.is_jump:
            return None
        above += step.effect
    return None


def callee_of(steps: list[Operation], call: int) -> tuple[Operation, list[str]] | None:
    """The step that loads the name which a call starts from, and the attributes taken from it."""
    index, arguments = call - 1, steps[call].value
    while arguments > 0 and index >= 0:
        arguments -= steps[index].effect
        index -= 1
    if arguments:
        return None
    index -= steps[index].name == "PUSH_NULL"
    attributes: list[str] = []
    while steps[index].name in ("LOAD_ATTR", "LOAD_METHOD"):
        attributes.insert(0, steps[index].value)
        index -= 1
    is_certain = not any(step.is_meeting for step in steps[index + 1 : call + 1])
    return (steps[index], attributes) if is_certain else None
