"""vla-eval's benchmarks, with instance masks and a list of starts to run.

`vlatrace serve` copies this package into its run folder. It runs in each
simulator's environment, from Python 3.8, and never imports vlatrace-jax.
"""
