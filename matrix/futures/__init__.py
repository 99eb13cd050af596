"""Python futures: the executor, and the worker that makes its calls."""
