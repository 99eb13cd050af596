"""The asyncio shell around a node. It performs effects, and has no rules."""
