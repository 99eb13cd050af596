"""What a partition's primary does for the jobs and chunks stored in it.

`service` routes each request. A job goes from `catalogue` (its id) to `chunks` (its inputs) to
`jobs` (its commit), and back to `chunks`, which grants the tasks and records their results.
tests/home shows the protocol message by message.
"""
