"""Asking Slurm or PBS for a policy's allocations. Other packages use only `calls`."""
