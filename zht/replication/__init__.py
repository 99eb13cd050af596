"""Primary-backup replication of partitions, and the services that run on a primary."""
