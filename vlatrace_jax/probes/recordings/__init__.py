"""Open-loop probes on a recorded dataset, where there is no simulator."""
