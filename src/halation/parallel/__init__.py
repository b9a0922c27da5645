"""Many devices: the ranks of a job, sharding, and the exchanges of sequence parallelism."""
