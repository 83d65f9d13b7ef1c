"""LIBERO-Plus (Fei et al., 2025), read from the user's own checkout."""
