"""What a condition does to a task, an observation or a forward call."""
