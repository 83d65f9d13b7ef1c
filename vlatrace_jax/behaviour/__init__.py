"""What the behaviour probes do to an episode, and what they keep of it."""
