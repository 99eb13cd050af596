"""What Slurm or PBS has given the job that this process runs in."""
