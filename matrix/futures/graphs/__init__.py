"""`Executor.get`, which runs Dask's graphs. Only this package imports Dask."""
