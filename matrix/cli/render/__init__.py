"""What the user sees: tables, progress, tasks' output and summaries."""
