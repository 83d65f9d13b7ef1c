"""One thin absl binary for each command."""
