"""ElastiSim's model of applications on a platform, in virtual time."""
