"""Serves a policy, with its interventions, to simulators elsewhere."""
