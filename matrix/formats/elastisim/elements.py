"""The elements of SimGrid's platform XML that we support, and the units of their values."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from xml.parsers import expat

from matrix.formats.elastisim.fields import read_bytes
from matrix.model.errors import InputError

MAX_NESTING = 32

_MEMBERS = "zone cluster host router link route zoneRoute prop"


class _Allowed(NamedTuple):
    children: str
    attributes: str
    """With "=", only that value is supported."""


_GRAMMAR = {
    "": _Allowed("platform", ""),
    "platform": _Allowed("zone cluster", "version"),
    "zone": _Allowed(_MEMBERS, "id routing=full"),
    "cluster": _Allowed(
        "prop",
        "id prefix radical suffix speed bw lat bb_bw bb_lat router_id core=1 topology=flat "
        "sharing_policy=splitduplex bb_sharing_policy=shared",
    ),
    "host": _Allowed("prop", "id speed core=1"),
    "router": _Allowed("", "id"),
    "link": _Allowed("prop", "id bandwidth latency sharing_policy=shared"),
    "route": _Allowed("link_ctn", "src dst symmetrical"),
    "zoneRoute": _Allowed("link_ctn", "src dst gw_src gw_dst symmetrical"),
    "link_ctn": _Allowed("", "id direction=none"),
    "prop": _Allowed("", "id value"),
}

_DECIMAL = {prefix: 1e3**power for power, prefix in enumerate(("", *"kMGTPEZY"))}
_BINARY = {f"{prefix}i": 1024.0**power for power, prefix in enumerate("KMGTPEZY", 1)}
_SPELLED = ("", "kilo", "mega", "giga", "tera", "peta", "exa")
SPEED = {
    "": 1.0,
    **{f"{prefix}f": size for prefix, size in _DECIMAL.items()},
    **{f"{prefix}flops": 1e3**power for power, prefix in enumerate(_SPELLED)},
}
BANDWIDTH = {
    "": 1.0,
    **{f"{prefix}Bps": size for prefix, size in (_DECIMAL | _BINARY).items()},
    **{f"{prefix}bps": size / 8 for prefix, size in (_DECIMAL | _BINARY).items()},
}
TIME = {"": 1.0, "s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "ps": 1e-12, "m": 60.0, "h": 3600.0}
PLAIN = {"": 1.0}
_QUANTITY = re.compile(r"((?:[0-9]{1,30}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?) *([a-zA-Z]*)")
_SMALLEST, _LARGEST = 1e-30, 1e30


@dataclass
class Element:
    tag: str
    where: str
    values: dict[str, str]
    children: list["Element"] = field(default_factory=list)

    def error(self, key: str, problem: str) -> InputError:
        return InputError(f"{self.where}, {key}: {problem}")

    def text(self, key: str, default: str | None = None) -> str:
        if (value := self.values.get(key, default)) is None:
            raise self.error(key, "it is missing.")
        return value

    def flag(self, key: str, default: str = "false") -> bool:
        if (word := self.text(key, default).strip().lower()) not in ("true", "yes", "false", "no"):
            raise self.error(key, f"it must be true or false, not {word[:60]!r}.")
        return word in ("true", "yes")

    def quantity(self, key: str, units: dict[str, float], default: str | None = None) -> float:
        text = self.text(key, default)
        if not (match := _QUANTITY.fullmatch(text.strip())) or match[2] not in units:
            examples = [unit for unit in ("Gf", "Tf", "Gbps", "GBps", "us", "ms") if unit in units]
            hint = f" with a unit such as {' or '.join(examples)}" if examples else ""
            raise self.error(key, f"{text[:60]!r} is not a number{hint}.")
        if (value := float(match[1]) * units[match[2]]) and not _SMALLEST <= value <= _LARGEST:
            raise self.error(key, f"it must be between {_SMALLEST:g} and {_LARGEST:g}.")
        return value

    def rate(self, key: str, units: dict[str, float]) -> float:
        if not (value := self.quantity(key, units)):
            raise self.error(key, "it is zero, so nothing that uses it would ever end.")
        return value

    def properties(self) -> "Element":
        pairs = {child.text("id"): child.text("value") for child in self.children}
        return Element("prop", self.where, pairs)


def read_elements(path: Path) -> Element:
    """Returns the <platform> element. Expat fetches nothing itself, and entities are refused."""
    parser = expat.ParserCreate()
    stack = [Element("", str(path), {})]

    def here() -> str:
        return f"{path}, line {parser.CurrentLineNumber}"

    def start(tag: str, values: dict[str, str]) -> None:
        parent = stack[-1]
        if tag not in (allowed := _GRAMMAR[parent.tag].children.split()):
            only = f" Here there may be: {', '.join(allowed)}." if allowed else ""
            raise InputError(f"{here()}: the element <{tag[:60]}> is not supported.{only}")
        if len(stack) > MAX_NESTING:
            raise InputError(f"{here()}: elements nest deeper than the limit of {MAX_NESTING}.")
        stack.append(Element(tag, f"{here()}, <{tag}>", values))
        parent.children.append(stack[-1])
        _check_attributes(stack[-1])

    def refuse_entity(name: str, *_: object) -> None:
        raise InputError(f"{here()}: entities such as {name[:60]!r} are not supported.")

    parser.StartElementHandler = start
    parser.EndElementHandler = lambda _: stack.pop()
    parser.EntityDeclHandler = parser.SkippedEntityHandler = refuse_entity
    try:
        parser.Parse(read_bytes(path), True)
    except (expat.ExpatError, LookupError, ValueError) as error:
        raise InputError(f"{path} cannot be read as XML: {error}.") from None
    return stack[0].children[0]


def _check_attributes(element: Element) -> None:
    known = dict(word.partition("=")[::2] for word in _GRAMMAR[element.tag].attributes.split())
    for key, value in element.values.items():
        if key not in known:
            raise element.error(key[:60], "this attribute is not supported.")
        if known[key] and value.strip().lower() != known[key]:
            raise element.error(key, f"{value[:60]!r} is not supported, only {known[key]}.")
