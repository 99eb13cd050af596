"""The commands, in modules that are named as they are typed.

Commands that share their code share a module: `control` has cancel and forget; `update` also has
hold and release; `cluster` has up, down, nodes, node and drain.

Loading is most of a short command's time. So what only some options or a stopped cluster need is
imported where that case begins, and tests/cli/test_imports.py keeps it so.
"""
