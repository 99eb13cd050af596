"""Jobs that wait for allocations, and the policies that ask for those."""
