"""`--fill`: which of a job's tasks this node starts in the time that is left, and how wide."""
