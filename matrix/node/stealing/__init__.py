"""Work stealing: a node that is short of tasks takes some from a peer's queue."""
