import os

import dask
import dask.array
import joblib
import pytest


@pytest.mark.slow
def test_it_schedules_dask(pool):
    total = dask.array.arange(10_000, chunks=1000).sum()
    job = dask.delayed(os.getenv)("MATRIX_JOB")
    assert dask.compute(total, job, scheduler=pool) == (sum(range(10_000)), str(pool.job))


def test_it_is_a_joblib_backend(pool):
    with joblib.parallel_config(backend=pool.joblib_backend()):
        call = joblib.delayed(lambda number: (number, os.getenv("MATRIX_JOB")))
        assert joblib.Parallel()(map(call, range(200))) == [(n, str(pool.job)) for n in range(200)]
        with pytest.raises(ValueError, match="invalid literal"):
            joblib.Parallel(n_jobs=2)(map(joblib.delayed(int), ["1", "x", "3"]))
