"""In matrix/node, only a class's own methods assign its fields."""

import ast
from pathlib import Path

import pytest

import matrix.node

ROOT = Path(matrix.node.__file__).parent


def foreign_assignments(source):
    """A module may also assign the fields of its own private records."""
    tree = ast.parse(source)
    own = {
        field.target.id
        for record in tree.body
        if isinstance(record, ast.ClassDef) and record.name.startswith("_")
        for field in record.body
        if isinstance(field, ast.AnnAssign)
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            field = node.value if isinstance(node, ast.Subscript) else node
            is_foreign = isinstance(field, ast.Attribute) and ast.unparse(field.value) != "self"
            if is_foreign and field.attr not in own:
                yield ast.unparse(node)


@pytest.mark.parametrize("path", sorted(ROOT.rglob("*.py")), ids=lambda path: path.stem)
def test_no_part_assigns_another_s_field(path):
    assert list(foreign_assignments(path.read_text())) == []


def test_the_check_finds_them():
    source = "self.a = self.b[0] = 1; queue.c += 1; self.queue.d[0] = 1"
    assert list(foreign_assignments(source)) == ["queue.c", "self.queue.d[0]"]
