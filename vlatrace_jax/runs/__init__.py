"""Plans a sweep, runs what its folder lacks, and tabulates the results."""
