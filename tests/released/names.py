"""Prints names-N.txt: the public names, each with its arguments."""

import inspect
from importlib import import_module

PACKAGES = ("matrix", "matrix.testing", "zht", "novht")


def described(name, thing):
    try:
        signature = inspect.signature(thing)
    except (TypeError, ValueError):  # An attribute, or an exception with no arguments of its own.
        return name
    bare = [one.replace(annotation=one.empty) for one in signature.parameters.values()]
    return f"{name}{inspect.Signature(bare)}"


def public_names():
    for package in map(import_module, PACKAGES):
        for name in package.__all__:
            thing = getattr(package, name)
            yield described(f"{package.__name__}.{name}", thing)
            for member in vars(thing) if isinstance(thing, type) else ():
                if not member.startswith("_"):
                    yield described(f"{package.__name__}.{name}.{member}", getattr(thing, member))


if __name__ == "__main__":
    print(*sorted(public_names()), sep="\n")
