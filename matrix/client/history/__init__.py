"""Run times and memory of earlier tasks, from which those of new ones are predicted."""
