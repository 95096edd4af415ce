"""Follow a value through Python functions, to tell what they do with it. In doubt, anything.

A use is a chain of attributes, and then how the last is used: by an operator, by being returned or assigned,
or, with no such ending, in a way that cannot be followed.
"""

import builtins
import contextlib
import functools
import inspect
import itertools
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from .capture import ships_by_name
from .origins import is_users_function
from .references import Chain
from .steps import Operation, callee_of, operations_of, taker_of

OPERATED, RETURNED, ASSIGNED = "<operated>", "<returned>", "<assigned>"
MAX_FOLLOWED = 1_000
_OPERATORS = (
    *("BINARY_", "COMPARE_OP", "CONTAINS_OP", "DELETE_SUBSCR", "DICT_MERGE", "DICT_UPDATE", "INPLACE_"),
    *("FORMAT_", "CONVERT_VALUE", "GET_ITER", "POP_JUMP", "TO_BOOL", "UNARY_", "IS_OP", "POP_TOP"),
)
_OPERATING_BUILTINS = (
    bool,
    dict,
    isinstance,
    iter,
    len,
    list,
    print,
    repr,
    reversed,
    set,
    sorted,
    str,
    tuple,
)
_KEEPING_PLACES = {("LIST_EXTEND", 1), ("LIST_APPEND", 1), ("LIST_TO_TUPLE", 0), ("CALL_INTRINSIC_1", 0)}
"""What builds the arguments of a call, with how many values then lie above them."""
_REFLECTION = {"eval", "exec", "globals", "locals", "vars"}
_LOCAL_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")


class _Scope(NamedTuple):
    function: FunctionType
    code: CodeType
    """The function's own, or that of something nested in it."""
    owner: Any = None
    """For a method: its instance, or the class of one that is yet to be made."""

    def is_self(self, step: Operation) -> bool:
        first = self.function.__code__.co_varnames[:1]
        return self.owner is not None and step.name in _LOCAL_LOADS and (step.value,) == first


def uses_of_name(function: FunctionType, name: str) -> set[Chain]:
    """Of one of the function's globals or free variables."""
    code = function.__code__
    return _Flow().variable(_Scope(function, code), name, (), is_global=name not in code.co_freevars)


def uses_of_argument(callee: Any, argument: int | str) -> set[Chain]:
    """Given by position or by keyword. A class is taken to be built, and its instance only to be called."""
    if isinstance(callee, type):
        return _Flow(callee).argument(_member(callee, "__init__", is_self=True), argument, ())
    return _Flow().argument(callee, argument, ())


def uses_of_self(cls: type) -> set[Chain]:
    """By all the methods of a class."""
    return _Flow(cls).own_methods()


def _member(owner: Any, name: str, is_self: bool = False) -> Any:
    """Without running a property, or any other code."""
    found = inspect.getattr_static(owner, name, None)
    if isinstance(found, staticmethod):
        return found.__func__
    is_instance = not isinstance(owner, type | ModuleType) and name not in getattr(owner, "__dict__", ())
    return MethodType(found, owner) if isinstance(found, FunctionType) and (is_self or is_instance) else found


def _wrapped_by(decorated: Any) -> Any:
    """A library's decorator is taken to pass its arguments on."""
    found = inspect.getattr_static(decorated, "__wrapped__", None)
    return found if isinstance(found, FunctionType) else None


def _methods_of(cls: type) -> list[Any] | None:
    """None if some are not the user's."""
    if any(
        ships_by_name(base) and base.__module__ not in ("builtins", "abc", "typing") for base in cls.__mro__
    ):
        return None
    members = [one for base in cls.__mro__ if not ships_by_name(base) for one in vars(base).values()]
    inner = (getattr(one, "fget", None) or getattr(one, "func", one) for one in members)
    return [one for one in inner if callable(one) and not isinstance(one, type | staticmethod)]


class _Flow:
    def __init__(self, private_class: type | None = None) -> None:
        """Only the methods of `private_class` can reach its instance, so its attributes can be followed."""
        self._private_class = private_class
        self._open: dict[object, Chain] = {}
        self._followed = 0

    def argument(self, callee: Any, argument: int | str, chain: Chain, owner: Any = None) -> set[Chain]:
        def after(count: int) -> int | str:
            return argument + count if isinstance(argument, int) else argument

        if isinstance(callee, functools.partial):
            return self.argument(callee.func, after(len(callee.args)), chain)
        if isinstance(callee, MethodType):
            return self.argument(callee.__func__, after(1), chain, callee.__self__)
        if any(callee is one for one in _OPERATING_BUILTINS):
            return {(*chain, OPERATED)}
        is_users = isinstance(callee, FunctionType) and is_users_function(callee)
        if not is_users and (wrapped := _wrapped_by(callee)):
            return self.argument(wrapped, argument, chain, owner)
        if not isinstance(callee, FunctionType):
            call = None if isinstance(callee, type) else _member(callee, "__call__")
            return self.argument(call, argument, chain) if isinstance(call, MethodType) else {chain}
        code = callee.__code__
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount * isinstance(argument, str)]
        name = argument if isinstance(argument, str) else next(iter(names[argument:]), "")
        if not name and isinstance(argument, int) and code.co_flags & inspect.CO_VARARGS:
            rest = code.co_varnames[code.co_argcount + code.co_kwonlyargcount]
            if (code, rest) not in self._open:
                return self.variable(_Scope(callee, code, owner), rest, chain, place=argument - len(names))
        if name not in names or (code, name) in self._open:
            return {chain}
        return self.variable(_Scope(callee, code, owner), name, chain)

    def own_methods(self) -> set[Chain]:
        cls = self._private_class
        if cls is None or (methods := _methods_of(cls)) is None:
            return {()}
        # A flow of its own, in which what is stored on the instance is not followed again.
        return {use for method in methods for use in _Flow().argument(method, 0, (), cls)}

    def variable(
        self, scope: _Scope, name: str, chain: Chain, is_global: bool = False, place: int | None = None
    ) -> set[Chain]:
        """With `place`, the value is at that place in the variable's tuple."""
        code, key = scope.code, (scope.code, name)
        if key in self._open:
            return set() if self._open[key] == chain else {chain}
        if not _REFLECTION.isdisjoint(code.co_names) and _calls_reflection(code):
            return {chain}
        self._open[key] = chain
        # A variable that is shared with an inner function is loaded as "fast" only to hand over its cell.
        is_shared = name in code.co_cellvars or name in code.co_freevars
        loads = _GLOBAL_LOADS if is_global else _LOCAL_LOADS[is_shared:]
        uses: set[Chain] = set()
        for index, step in enumerate(operations_of(code)):
            if step.name in loads and step.value == name:
                uses |= (
                    self._value(scope, index, chain)
                    if place is None
                    else self._packed(scope, index, place, chain)
                )
        for inner in code.co_consts:
            if isinstance(inner, CodeType) and (is_global or name in inner.co_freevars):
                found = self.variable(scope._replace(code=inner), name, chain, is_global, place)
                uses |= {use[:-1] if use[-1:] == (RETURNED,) else use for use in found}
        del self._open[key]
        return uses

    def _value(self, scope: _Scope, index: int, chain: Chain) -> set[Chain]:
        """The uses of what this step leaves on the stack."""
        steps = operations_of(scope.code)
        self._followed += 1
        if self._followed > MAX_FOLLOWED or (taker := taker_of(steps, index)) is None:
            return {chain}
        index, above = taker
        step = steps[index]
        if step.name in ("LOAD_ATTR", "LOAD_METHOD"):
            longer = (*chain, step.value)
            return {longer} if step.effect else self._value(scope, index, longer) or {longer}
        if step.name == "STORE_ATTR":
            return self._stored_on(scope, index, chain) if above else {(*chain, step.value, ASSIGNED)}
        if step.name == "STORE_FAST" or (step.name == "STORE_DEREF" and step.value in scope.code.co_cellvars):
            return self.variable(scope, step.value, chain)
        if step.name == "CALL" and above < step.value:
            argument = step.keywords[-1 - above] if above < len(step.keywords) else step.value - 1 - above
            return self._passed(scope, index, step.value, argument, chain)
        if step.name in ("BUILD_LIST", "BUILD_TUPLE") and above < step.value:
            return self._packed(scope, index, step.value - 1 - above, chain)
        if step.name == "RETURN_VALUE":
            return {(*chain, RETURNED)}
        if step.name == "LOAD_SUPER_ATTR":
            return {(*chain, step.value)}
        is_operand = step.name.startswith(_OPERATORS) or (step.name == "STORE_SUBSCR" and above < 2)
        return {(*chain, OPERATED) if is_operand else chain}

    def _stored_on(self, scope: _Scope, index: int, chain: Chain) -> set[Chain]:
        target, store = operations_of(scope.code)[index - 1 : index + 1]
        if not scope.is_self(target) or scope.owner is not self._private_class:
            return {chain}
        uses = self.own_methods()
        if any(use[:1] in ((), (RETURNED,), ("__dict__",)) for use in uses):
            return {chain}
        tails = (use[1:] for use in uses if use[0] == store.value and use[1:] != (ASSIGNED,))
        return {(*chain, *(tail[:-1] if tail[-1:] == (RETURNED,) else tail)) for tail in tails}

    def _packed(self, scope: _Scope, index: int, place: int, chain: Chain) -> set[Chain]:
        """The uses of an item of the sequence that this step leaves, as a wrapper hands on its `*args`."""
        steps = operations_of(scope.code)
        while (taker := taker_of(steps, index)) is not None:
            index, above = taker
            if steps[index].name == "CALL_FUNCTION_EX":
                return self._passed(scope, index, above + 1, place, chain)
            if (steps[index].name, above) not in _KEEPING_PLACES:
                break
        return {chain}

    def _passed(self, scope: _Scope, call: int, values: int, argument: int | str, chain: Chain) -> set[Chain]:
        uses = set()
        for use in self.argument(_resolve(scope, call, values), argument, chain):
            uses |= self._value(scope, call, use[:-1]) if use[-1:] == (RETURNED,) else {use}
        return uses


def _calls_reflection(code: CodeType) -> bool:
    """`vars(other)` is harmless, and so is `model.eval()`."""
    steps = operations_of(code)
    return any(
        step.name in _GLOBAL_LOADS
        and step.value in _REFLECTION
        and (step.value != "vars" or after.name == "CALL")
        for step, after in itertools.pairwise(steps)
    )


def _resolve(scope: _Scope, call: int, values: int) -> Any:
    """What a call calls, or None if that is known only when it runs."""
    if (callee := callee_of(operations_of(scope.code), call, values)) is None:
        return None
    root, attributes = callee
    function: Any = scope.function
    found = None
    if scope.is_self(root) and attributes:
        found = _member(scope.owner, attributes.pop(0), is_self=True)
    elif root.name in _GLOBAL_LOADS:
        found = function.__globals__.get(root.value, getattr(builtins, root.value, None))
    elif root.name == "LOAD_DEREF" and root.value in function.__code__.co_freevars:
        with contextlib.suppress(ValueError):  # The cell is empty.
            found = (function.__closure__ or ())[
                function.__code__.co_freevars.index(root.value)
            ].cell_contents
    return functools.reduce(_member, attributes, found)
