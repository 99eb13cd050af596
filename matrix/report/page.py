"""A self-contained HTML page. Whatever is not `Markup` is text, and is escaped."""

import html
from collections.abc import Iterable, Sequence
from importlib import resources
from pathlib import Path

from matrix.model.errors import InputError

_CONTROLS = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160)) if code != 10}
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


class Markup(str):
    """HTML that is already escaped. Concatenating or formatting it gives plain text again."""


def tag(name: str, /, *children: str, **attributes: str | float | None) -> Markup:
    """`class_` gives "class", and `text_anchor` "text-anchor". None leaves an attribute out."""
    spelled = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_attribute(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{spelled}>{''.join(map(_escaped, children))}</{name}>")


def _attribute(value: str | float) -> str:
    return _escaped(str(value)) if isinstance(value, str) else f"{round(value, 2):g}"


def _escaped(text: str) -> str:
    if isinstance(text, Markup):
        return text
    # A file name that is not UTF-8 has lone surrogates.
    return html.escape(text.translate(_CONTROLS).encode(errors="backslashreplace").decode())


def stylesheet() -> Markup:
    return tag("style", Markup(resources.files(__package__).joinpath("style.css").read_text()))


def page(title: str, *parts: str, subtitle: str = "") -> Markup:
    head = Markup(
        f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
    )
    header = tag("header", tag("h1", title), tag("p", subtitle))
    document = tag(
        "html",
        tag("head", head, tag("title", title), stylesheet()),
        tag("body", header, *parts),
        lang="en",
    )
    return Markup(f"<!doctype html>{document}\n")


def save(path: Path, document: Markup) -> None:
    try:
        path.write_text(document, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def section(heading: str, *parts: str, note: str = "") -> Markup:
    return tag("section", tag("h2", heading), tag("p", note, class_="note"), *parts)


def beside(*sections: Markup) -> Markup:
    return tag("div", *sections, class_="beside")


def figures(*pairs: tuple[str, str]) -> Markup:
    """Headline figures, each as (label, value)."""
    return tag("dl", *(tag("div", tag("dt", label), tag("dd", value)) for label, value in pairs))


def callouts(texts: Iterable[str]) -> Markup:
    """What stands between `backticks` is set as code."""
    return tag("div", *(tag("p", *_prose(text), class_="callout") for text in texts))


def _prose(text: str) -> list[str]:
    return [code(part) if place % 2 else part for place, part in enumerate(text.split("`"))]


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Markup:
    head = tag("tr", *(tag("th", heading) for heading in headings))
    return tag("table", head, *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))


def code(text: str) -> Markup:
    return tag("code", text)
