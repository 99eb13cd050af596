"""Choosing cores and a start for each moldable task, to get the most work into a window."""
