"""What the user typed: options, their checks, and the job that they describe."""
