"""The LIBERO benchmark, built from its own files without robosuite."""
