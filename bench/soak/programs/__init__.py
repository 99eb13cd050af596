"""What the users run."""
