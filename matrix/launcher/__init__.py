"""The launcher: the small process that starts tasks and makes sure they end.

A command passes through launcher.py (the order), groups.py (the slot), process/commands.py,
process/start.py, process/programs.py and process/spawn.py (the start), process/supervisor.py and
process/execution.py (the end), and reports.py. mpi/, slurm/ and workers/ add ranks, Slurm steps and
function calls.
"""
