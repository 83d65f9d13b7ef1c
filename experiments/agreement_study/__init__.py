"""Measures whether a policy does the same in each way of running LIBERO."""
