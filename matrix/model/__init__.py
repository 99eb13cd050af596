"""Jobs, tasks and messages as plain typed data."""
