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
    offset: int = 0
    """A jump's `value` is that of its target."""


@functools.lru_cache(maxsize=4096)
def operations_of(code: CodeType) -> list[Operation]:
    found: list[Operation] = []
    keywords: tuple[str, ...] = ()
    owed, is_meeting = 0, False
    for one in dis.get_instructions(code):
        count, is_meeting = len(found), is_meeting or one.is_jump_target
        name = one.opname.replace("_BORROW", "").replace("FAST_CHECK", "FAST")
        effect = 0 if name in _SKIPPED else dis.stack_effect(one.opcode, one.arg, jump=False)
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
        if len(found) > count:
            found[count], is_meeting = found[count]._replace(is_meeting=is_meeting, offset=one.offset), False
    return found


def taker_of(steps: list[Operation], index: int) -> tuple[int, int] | None:
    """The step that takes what `steps[index]` left on top, and how many values then lie above that."""
    above, later = 0, index + 1
    while later < len(steps):
        step = steps[later]
        if above == 1 and (step.name == "DUP_TOP_TWO" or step[:2] == ("COPY", 2) == steps[later + 1][:2]):
            return later + 1 + (step.name == "COPY"), above  # As in `row["n"] += 1`: the subscript.
        is_copy_above = step.name == "COPY" and step.value <= above
        if step.name.startswith(_REORDER) and not is_copy_above:
            return None
        is_push = step.name in _ONLY_PUSH or (step.name.startswith("BUILD_") and step.effect == 1)
        only_pops = step.is_jump or step.name == "POP_TOP"
        if (not above and not is_push) or above + step.effect + only_pops <= 0:
            return later, above
        above, later = above + step.effect, later + 1
        # Whichever branch of an expression runs, the same operation takes what lies beneath it.
        if step.name == "JUMP_FORWARD":
            later = next(number for number in range(later, len(steps)) if steps[number].offset >= step.value)
        elif step.is_jump and "JUMP_IF" not in step.name and "JUMP_FORWARD_IF" not in step.name:
            return None
    return None


def callee_of(steps: list[Operation], call: int, arguments: int) -> tuple[Operation, list[str]] | None:
    """The step that loads the name which a call starts from, and the attributes taken from it.

    `arguments` is how many values lie above that on the stack.
    """
    index = call - 1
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
