"""`--resume`. Start at `inherit`, which has the steps in their order."""
