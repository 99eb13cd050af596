"""The commands, in modules that are named as they are typed.

Commands that share their code share a module: `run` also has submit; `status` has wait, tasks and
logs; `control` has cancel, retry and forget; `cluster` has up, down, nodes, node and drain.
"""
