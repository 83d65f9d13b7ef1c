"""The probes: what each runs, and its tables and sections of a report."""
