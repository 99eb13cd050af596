"""From a result in the table to its future."""
