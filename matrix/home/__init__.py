"""What a partition's primary does for the jobs and chunks stored in it."""
