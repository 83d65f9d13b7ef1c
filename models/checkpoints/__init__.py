"""Readers for the places and formats that weights are kept in."""
