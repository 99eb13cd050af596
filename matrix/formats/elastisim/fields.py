"""Typed access to JSON objects, with errors that say where the value stands."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import TypeVar

from matrix.formats.elastisim.formulas import MAX_NUMBER, Formula
from matrix.formats.lines import TextFile
from matrix.model.errors import InputError

MAX_FILE_BYTES = 256 << 20

Word = TypeVar("Word", bound=str)


def read_bytes(path: Path) -> bytes:
    return TextFile(str(path)).read(MAX_FILE_BYTES)


def read_object(path: Path) -> "Fields":
    try:
        return Fields(str(path), json.loads(read_bytes(path), parse_int=float))
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}, column {error.colno}: it is not JSON. {error.msg}."
        ) from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not Unicode text. Save it as UTF-8.") from None
    except RecursionError:
        raise InputError(f"{path} nests too deeply to be read.") from None


def shown(value: object) -> str:
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    return f"{value:g}" if isinstance(value, float) else json.dumps(value)[:60]


class Fields:
    """Keys may be in any case, and null is as good as absent. A default of None means required."""

    def __init__(self, where: str, value: object) -> None:
        if not isinstance(value, dict):
            raise InputError(f"{where}: it must be a JSON object, not {shown(value)}.")
        self.where = where
        self._values = {key.lower(): each for key, each in value.items() if each is not None}

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def error(self, key: str, problem: str) -> InputError:
        return InputError(f"{self.where}, {key}: {problem}")

    def wrong(self, key: str, wanted: str) -> InputError:
        return self.error(key, f"it must be {wanted}, not {shown(self._values[key])}.")

    def get(self, key: str, default: object = None) -> object:
        if (value := self._values.get(key, default)) is None:
            raise self.error(key, "it is missing.")
        return value

    def flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self.get(key, default), bool):
            raise self.wrong(key, "true or false")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        if not isinstance(value := self.get(key, default), str):
            raise self.wrong(key, "a string")
        return value

    def choice(self, key: str, words: Collection[Word], default: Word | None = None) -> Word:
        given = self.text(key, default).strip().lower()
        for word in words:
            if word == given:
                return word
        raise self.wrong(key, f"one of {', '.join(words)}")

    def number(self, key: str, default: float | None = None) -> float:
        if not isinstance(value := self.get(key, default), float) or not 0 <= value <= MAX_NUMBER:
            raise self.wrong(key, f"a number from 0 to {MAX_NUMBER:g}")
        return value

    def whole(self, key: str, least: int, default: int | None = None) -> int:
        value = self.get(key, None if default is None else float(default))
        if not isinstance(value, float) or not value.is_integer() or value < least:
            raise self.wrong(key, f"a whole number of at least {least}")
        return int(value)

    def formula(self, key: str, default: float | None = None) -> Formula:
        where, value = f"{self.where}, {key}", self.get(key, default)
        if isinstance(value, str):
            return Formula.parse(where, value)
        if not isinstance(value, float):
            raise self.wrong(key, "a number or a formula")
        return Formula(where, (self.number(key, default),))

    def items(self, key: str) -> list[object]:
        if not isinstance(value := self.get(key), list):
            raise self.wrong(key, "a list")
        return value
