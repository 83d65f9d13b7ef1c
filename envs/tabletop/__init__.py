"""A small world of primitives that needs no files, OpenGL or GPU."""
