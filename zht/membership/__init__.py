"""Who is in the cluster: leases, Paxos on each next view, and where partitions go."""
