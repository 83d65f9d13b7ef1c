"""Run folders: what a sweep stores, and the tables and pages made of it."""
