"""The original LIBERO, run in an environment of its own."""
