"""Formulas in ExprTk's syntax, compiled to postfix steps over a fixed table of functions."""

import functools
import math
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from matrix.model.errors import InputError

MAX_CHARACTERS = 10_000
MAX_DEPTH = 100
MAX_NUMBER = 1e100
"""Leaves room for any product of a payload, a speed and a count of nodes."""
_NAMES_SHOWN = 30

Variables = Mapping[str, float | str]
"""A value that is a string is itself a formula, which may use the variables that are numbers."""


class MissingArgument(InputError):
    """A formula names a variable that was not given."""


class _Call(NamedTuple):
    function: Callable[..., float]
    arity: int


_Step = float | str | _Call


def _divide(a: float, b: float) -> float:
    return a / b if b else a * math.inf


def _choose(condition: float, yes: float, no: float) -> float:
    return yes if condition else no


_CONDITIONAL, _PRODUCT, _SIGN, _POWER = 1, 6, 7, 8
_OPERATORS: dict[str, tuple[int, Callable[[float, float], float]]] = {
    **dict.fromkeys(("or", "|"), (2, lambda a, b: bool(a or b))),
    **dict.fromkeys(("and", "&"), (3, lambda a, b: bool(a and b))),
    **dict.fromkeys(("==", "="), (4, operator.eq)),
    **dict.fromkeys(("!=", "<>"), (4, operator.ne)),
    "<": (4, operator.lt),
    "<=": (4, operator.le),
    ">": (4, operator.gt),
    ">=": (4, operator.ge),
    "+": (5, operator.add),
    "-": (5, operator.sub),
    "*": (_PRODUCT, operator.mul),
    "/": (_PRODUCT, _divide),
    "%": (_PRODUCT, math.fmod),
    "^": (_POWER, math.pow),
}
_AS_IN_C = """
    ceil floor trunc sqrt exp log log2 log10 sin cos tan asin acos atan sinh cosh tanh
"""
_ANY = -1
_FUNCTIONS = {
    **{name: _Call(getattr(math, name), 1) for name in _AS_IN_C.split()},
    "abs": _Call(abs, 1),
    "not": _Call(operator.not_, 1),
    "round": _Call(lambda x: math.trunc(x + math.copysign(0.5, x)), 1),
    "pow": _Call(math.pow, 2),
    "atan2": _Call(math.atan2, 2),
    "if": _Call(_choose, 3),
    "clamp": _Call(lambda low, x, high: min(max(x, low), high), 3),
    "min": _Call(lambda *all: min(all), _ANY),
    "max": _Call(lambda *all: max(all), _ANY),
    "sum": _Call(lambda *all: sum(all), _ANY),
    "avg": _Call(lambda *all: sum(all) / len(all), _ANY),
}
_NUMBER = re.compile(r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_NAME = re.compile(r"[^\W\d]\w*")
_TOKEN = re.compile(rf"{_NUMBER.pattern}|{_NAME.pattern}|[<>=!]=|<>|\S")


@dataclass(frozen=True)
class Formula:
    where: str
    """The file, task and field in which the formula stands."""
    steps: tuple[_Step, ...]

    @classmethod
    def parse(cls, where: str, text: str) -> "Formula":
        try:
            return cls(where, _compile(text))
        except InputError as error:
            raise InputError(f"{where}: {error}") from None

    @property
    def names(self) -> list[str]:
        return [step for step in self.steps if isinstance(step, str)]

    def value(self, variables: Variables) -> float:
        """As in C, only the result must be finite: a branch that is not taken may divide by 0."""
        stack: list[float] = []
        for step in self.steps:
            if isinstance(step, _Call):
                stack[-step.arity :] = [_apply(step, stack[-step.arity :])]
            else:
                stack.append(self._look_up(step, variables) if isinstance(step, str) else step)
        if not math.isfinite(stack[0]):
            raise self.refusal(stack[0], "a finite number", variables)
        return stack[0]

    def amount(self, variables: Variables) -> float:
        if not 0 <= (value := self.value(variables)) <= MAX_NUMBER:
            raise self.refusal(value, f"from 0 to {MAX_NUMBER:g}", variables)
        return value

    def refusal(self, value: float, wanted: str, variables: Variables) -> InputError:
        given = ", ".join(f"{name} = {variables[name]}" for name in dict.fromkeys(self.names))
        return InputError(
            f"{self.where}: it is {value:g}{given and f' with {given}'}, and must be {wanted}."
        )

    def _look_up(self, name: str, variables: Variables) -> float:
        if (value := variables.get(name)) is None:
            known = ", ".join(sorted(filter(_NAME.fullmatch, variables))[:_NAMES_SHOWN])
            raise MissingArgument(f"{self.where}: no argument is named {name!r}, only {known}.")
        if not isinstance(value, str):
            return value
        numbers = {name: each for name, each in variables.items() if not isinstance(each, str)}
        return Formula.parse(f"{self.where}, argument {name}", value).value(numbers)


def _apply(call: _Call, arguments: list[float]) -> float:
    try:
        return float(call.function(*arguments))
    except OverflowError:
        return math.inf
    except ValueError:
        return math.nan


@functools.lru_cache(1024)
def _compile(text: str) -> tuple[_Step, ...]:
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"the formula is longer than the limit of {MAX_CHARACTERS:,} characters.")
    parser = _Parser(text)
    parser.expression(0, 0)
    parser.expect("")
    return tuple(parser.steps)


class _Parser:
    def __init__(self, text: str) -> None:
        self.steps: list[_Step] = []
        self._tokens = [("", len(text)), *[(m[0], m.start()) for m in _TOKEN.finditer(text)][::-1]]
        """Each token with its offset, in reverse: the next token is last. "" marks the end."""
        self._last = ""

    def expression(self, floor: int, depth: int) -> None:
        """Takes the operators that bind more tightly than `floor`."""
        if depth > MAX_DEPTH:
            raise InputError(f"the formula nests deeper than the limit of {MAX_DEPTH}.")
        self._operand(depth)
        while True:
            symbol = self._next.lower()
            is_implied = symbol not in _OPERATORS and self._implies_product()
            level, function = _OPERATORS.get("*" if is_implied else symbol, (0, None))
            if function and level > floor:
                if not is_implied:
                    self._take()
                self.expression(level - (level == _POWER), depth + 1)
                self.steps.append(_Call(function, 2))
            elif symbol == "?" and floor < _CONDITIONAL:
                self._take()
                self.expression(0, depth + 1)
                self.expect(":")
                self.expression(0, depth + 1)
                self.steps.append(_Call(_choose, 3))
            else:
                return

    def expect(self, token: str) -> None:
        if self._next != token:
            raise self._unexpected(repr(token) if token else "an operator")
        self._take()

    def _operand(self, depth: int) -> None:
        if _NUMBER.match(self._next):
            self.steps.append(float(self._take()))
        elif _NAME.match(self._next):
            name = self._take()
            if self._next == "(":
                self._call(name, depth)
            else:
                self.steps.append(name)
        elif self._next in ("-", "+"):
            sign = operator.neg if self._take() == "-" else operator.pos
            self.expression(_SIGN, depth + 1)
            self.steps.append(_Call(sign, 1))
        elif self._next == "(":
            self._take()
            self.expression(0, depth + 1)
            self.expect(")")
        else:
            raise self._unexpected("a number or a name")

    def _call(self, name: str, depth: int) -> None:
        if (call := _FUNCTIONS.get(name.lower())) is None:
            raise InputError(f"{name!r} is not a function. There are: {', '.join(_FUNCTIONS)}.")
        count = 0
        while not count or self._next == ",":
            self._take()
            self.expression(0, depth + 1)
            count += 1
        self.expect(")")
        if call.arity not in (count, _ANY):
            raise InputError(f"{name} takes {call.arity} values, not {count}.")
        self.steps.append(_Call(call.function, count))

    def _implies_product(self) -> bool:
        """Whether a multiplication sign is left out here, as in 2(3), 2x and (a)(b)."""
        is_factor = self._next == "(" or _NAME.match(self._next)
        return bool(is_factor) and not _NAME.match(self._last)

    @property
    def _next(self) -> str:
        return self._tokens[-1][0]

    def _take(self) -> str:
        self._last = self._tokens.pop()[0]
        return self._last

    def _unexpected(self, wanted: str) -> InputError:
        token, place = self._tokens[-1]
        found = repr(token[:40]) if token else "its end"
        return InputError(f"the formula needs {wanted} at character {place + 1}, not {found}.")
