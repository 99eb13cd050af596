"""`--fill [WINDOW]`, whose value may be left out although a command follows."""

import math
import re

import click

from matrix.cli.options import values as v

_TO_THE_END = "\0"
"""Stands for a window that was left out. No argument can hold it."""
_NUMBER_FIRST = re.compile(r"-?\.?\d[\w.:-]*")


def _parse(text: str) -> float:
    return math.inf if text == _TO_THE_END else float(v.POSITIVE_DURATION(text))


fill_option = click.option(
    "--fill",
    type=v.Parsed("[WINDOW]", _parse),
    metavar="[WINDOW]",
    help="Do the most work that fits the allocation, or a window such as 2h.",
)


class JobCommand(click.Command):
    """A command whose options end where the user's own command begins."""

    allow_interspersed_args = False

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """A word after `--fill` is its window only if it starts with a number."""
        with_value = {
            flag
            for one in self.params
            if isinstance(one, click.Option) and not one.is_flag
            for flag in one.opts
        }
        args, at = list(args), 0
        while at < len(args) and args[at].startswith("-") and args[at] != "--":
            if args[at] == "--fill" and not _NUMBER_FIRST.fullmatch("".join(args[at + 1 : at + 2])):
                args.insert(at + 1, _TO_THE_END)
            at += 2 if _takes_next(args[at], with_value) else 1
        return super().parse_args(ctx, args)


def _takes_next(word: str, with_value: set[str]) -> bool:
    """Short options may be joined, as in -kj 4, and so may a value, as in -j4."""
    if word.startswith("--"):
        return word in with_value
    takers = [f"-{letter}" in with_value for letter in word[1:]]
    return any(takers) and not any(takers[:-1])
