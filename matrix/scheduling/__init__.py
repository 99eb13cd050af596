"""A node's queues, its ledger of cores, and both kinds of stealing."""
