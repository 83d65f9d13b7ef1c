"""Headless OpenGL rendering, in processes of its own."""
