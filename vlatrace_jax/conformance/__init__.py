"""Tells an author what a policy or a world of their own gets wrong."""
