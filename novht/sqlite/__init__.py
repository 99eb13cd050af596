"""The engine on the standard library's SQLite."""
