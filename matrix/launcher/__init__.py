"""The launcher: the small process that starts tasks and makes sure they end."""
