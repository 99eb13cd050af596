"""Resource stealing: a task that needs several nodes reserves cores on them, as a gang."""
