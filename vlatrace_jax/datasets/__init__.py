"""Reads recorded LeRobot datasets, of formats v2.1 and v3.0."""
