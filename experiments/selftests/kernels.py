"""The devices, attention at the real models' sizes, and the CKA kernels."""

from collections.abc import Iterator
import functools

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from vlatrace_jax import attention
from vlatrace_jax import cka
from vlatrace_jax.experiments import checkup
from vlatrace_jax.experiments.selftests import checking

# Tokens, heads, key heads and head width. A GPU picks its kernels by these.
_ATTENTION_SHAPES = {
  "pi05": (544, 8, 1, 256),
  "openvla": (304, 32, 32, 128),
  "siglip": (256, 16, 16, 72),
}
_ATTENTION_LIMITS = {"float32": 2e-5, "bfloat16": 0.015}
_CKA_LIMIT = 3e-6


def device_checks(_: checking.Options) -> Iterator[checking.Check]:
  """Yields the check that JAX uses the GPU, if the machine has one."""
  yield checking.Check(
    "devices", lambda: checking.Outcome(notes=[checkup.check_devices()])
  )


def attention_checks(_: checking.Options) -> Iterator[checking.Check]:
  """Yields a check of each shape, with the kernel that a sweep would use."""
  for name, shape in _ATTENTION_SHAPES.items():
    yield checking.Check(
      f"attention/{name}", functools.partial(_check_attention, *shape)
    )


def cka_checks(_: checking.Options) -> Iterator[checking.Check]:
  """Yields the check of the CKA kernels."""
  yield checking.Check("cka", _check_cka)


def record_cka(_: checking.Options | None = None) -> dict[str, np.ndarray]:
  """Returns each kernel's results on three layers of made-up features."""
  rng = np.random.RandomState(0)
  shared = rng.standard_normal((96, 8))
  noise = rng.standard_normal((2, 3, 96, 256))
  x, y = shared @ rng.standard_normal((2, 3, 8, 256)) + 3 * noise
  # Real activations have a large offset, and a few very large channels.
  x[..., 0] *= 20
  x, y = (x + 100).astype(np.float32), y.astype(np.float32)
  groups = np.arange(96) // 8
  sums = cka.Accumulator.empty((3,))
  sums = sums.add(x[:, :48], y[:, :48]).add(x[:, 48:], y[:, 48:])
  results = {
    "layerwise": cka.layerwise(x, y),
    "debiased": cka.layerwise(x, y, debiased=True),
    "pairwise": cka.pairwise(x),
    "rbf": cka.rbf_cka(x[0], y[0]),
    "interval": cka.interval(x, y, groups=groups),
    "accumulator": sums.result(),
  }
  return {name: np.asarray(result) for name, result in results.items()}


def _check_cka() -> checking.Outcome:
  stored = checking.read_stored("cka")
  differences = [
    np.abs(found - stored[name]).max() for name, found in record_cka().items()
  ]
  return checking.Outcome(
    [checking.Measurement("largest error", np.max(differences), _CKA_LIMIT)]
  )


def _check_attention(
  tokens: int, heads: int, key_heads: int, width: int
) -> checking.Outcome:
  """Compares with NumPy's float64, which needs no stored values."""
  rng = np.random.RandomState(0)
  query = 2 * rng.standard_normal((tokens, heads, width))
  key, value = rng.standard_normal((2, tokens, key_heads, width))
  # As in a knockout: in every other head, the prompt cannot read the images.
  allowed = np.ones((heads, tokens, tokens), bool)
  allowed[::2, -32:, :-32] = False

  def by_head(array: np.ndarray) -> np.ndarray:
    return array.repeat(heads // array.shape[1], axis=1).swapaxes(0, 1)

  logits = by_head(query) @ by_head(key).mT * width**-0.5
  weights = special.softmax(np.where(allowed, logits, -np.inf), axis=-1)
  expected = (weights @ by_head(value)).swapaxes(0, 1)

  measurements = []
  for dtype, limit in _ATTENTION_LIMITS.items():
    found, _ = jax.jit(attention.attend)(
      np.float32(query),
      key.astype(jnp.dtype(dtype)),
      value.astype(jnp.dtype(dtype)),
      allowed,
    )
    error = checking.relative_error(found, expected)
    measurements.append(checking.Measurement(f"error in {dtype}", error, limit))
  return checking.Outcome(measurements)
