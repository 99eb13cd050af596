"""Four kinds of user on a real Slurm and a slow file system, while allocations end and are killed.

`python -m bench.soak [MINUTES [SEED]]` needs root, gcc, Snakemake and the test bed of tests/deploy.
It exits with an error if anything is lost or leaked, and then keeps its directory.

For the first two thirds, one allocation and one executor are spared, so that a leak has time to
show in their processes. In the last third nothing is, and the whole cluster dies now and then.
"""
