"""The launcher: the small process that starts tasks and makes sure they end.

A command passes through launcher.py (the order), groups.py (the slot), process/commands.py,
process/start.py, process/programs.py and process/spawn.py (the start), process/supervisor.py and
process/execution.py (the end), output/, and reports.py. mpi/, slurm/ and workers/ add ranks, Slurm
steps and function calls.

One thread runs the loop, and calls no file system but /proc: threads.py does that for it. For the
same reason nothing is imported once the loop runs.
"""
