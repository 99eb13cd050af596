"""`matrix quote`: how long work that has not run would take. Start at `quoter`."""
