"""Functions with ranks: how the client has them started, and what each rank does."""
