"""Long-lived processes that make a job's function calls. The launcher reads no call's values."""
