"""A small environment of primitives that needs no files, OpenGL or GPU."""
