"""Pure functions that decide what may run when."""
