"""`python -m matrix.futures.ranks`: one rank of one call."""

from matrix.futures.ranks.rank import main

main()
