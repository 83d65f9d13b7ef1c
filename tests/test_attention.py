import jax
import numpy as np
import pytest

from vlatrace_jax import attention
from vlatrace_jax import knockout
from vlatrace_jax import tokens

ROLES = len(tokens.Role)


@pytest.mark.parametrize("seed", range(5))
def test_the_mask_is_the_expanded_knockout_and_blocked_edges_weigh_nothing(
  seed,
):
  rng = np.random.RandomState(seed)
  roles = rng.randint(ROLES, size=12)
  removed = knockout.Knockout(
    rng.rand(1, 4, ROLES, ROLES) < [0.3, 1.1][seed % 2]
  )
  allowed = attention.mask(np.ones((5, 12), bool), roles, removed.blocked[0])
  np.testing.assert_array_equal(allowed, ~removed.expand(roles)[0, :, -5:])
  query, key = 30 * rng.randn(5, 4, 8), rng.randn(12, 2, 8).astype(np.float32)
  _, weights = attention.attend(query, key, key, allowed)
  assert not np.asarray(weights)[~np.asarray(allowed)].any()
  np.testing.assert_allclose(weights.sum(axis=-1), 1, atol=1e-6)


@pytest.mark.parametrize("key_heads", [1, 2, 4])
def test_it_agrees_with_jax(key_heads):
  rng = np.random.RandomState(key_heads)
  query = rng.randn(5, 4, 8).astype(np.float32)
  key, value = rng.randn(2, 12, key_heads, 8).astype(np.float32)
  allowed = rng.rand(4, 5, 12) < 0.7
  with jax.default_matmul_precision("highest"):
    expected = jax.nn.dot_product_attention(query, key, value, mask=allowed)
  np.testing.assert_allclose(
    attention.attend(query, key, value, allowed)[0], expected, atol=1e-5
  )
