"""Keeps the steps that a task starts with srun to the task's own nodes, cores and GPUs.

Slurm knows nothing of tasks, and no variable can place a step whose size is still to be chosen. So
a task finds a wrapper of srun on its PATH, which asks the launcher how to change the command. Each
rank of the step then reports to the launcher of its node from a task prolog, and is pinned, counted
and killed with the task.
"""
