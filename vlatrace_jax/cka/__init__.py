"""Centred kernel alignment (Kornblith et al., 2019), for any JAX project.

The functions are pure, work under `jit`, `vmap` and `grad`, and need only JAX
and NumPy.
"""

from vlatrace_jax.cka.accumulator import Accumulator
from vlatrace_jax.cka.kernels import drift
from vlatrace_jax.cka.kernels import layerwise
from vlatrace_jax.cka.kernels import linear_cka
from vlatrace_jax.cka.kernels import pairwise
from vlatrace_jax.cka.kernels import rbf_cka
from vlatrace_jax.cka.resampling import interval
from vlatrace_jax.cka.resampling import permutation_floor
from vlatrace_jax.cka.resampling import random_floor

__all__ = [
  "Accumulator",
  "drift",
  "interval",
  "layerwise",
  "linear_cka",
  "pairwise",
  "permutation_floor",
  "random_floor",
  "rbf_cka",
]
