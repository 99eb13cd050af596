"""`matrix.Client` and `Job`: jobs of commands, with lasting ids."""
