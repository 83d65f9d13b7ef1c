import jax
import jax.numpy as jnp
import numpy as np
import pytest

from vlatrace_jax import attention
from vlatrace_jax import devices
from vlatrace_jax import fused_attention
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


@pytest.fixture
def fusing(monkeypatch):
  """XLA's kernel stands in for cuDNN's, behind the same call."""
  calls, kernel = [], jax.nn.dot_product_attention

  def counted(*arguments, **options):
    calls.append(len(arguments[0]))
    return kernel(*arguments, **options)

  monkeypatch.setattr(fused_attention, "implementation", lambda: "xla")
  monkeypatch.setattr(jax.nn, "dot_product_attention", counted)
  fused_attention._agrees.cache_clear()
  rng = np.random.RandomState(0)
  key, value = jnp.asarray(rng.randn(2, 70, 2, 8), jnp.bfloat16)
  query = rng.randn(64, 4, 8).astype(np.float32)
  yield calls, query, key, value, rng.rand(3, 4, 64, 70) < 0.6
  fused_attention._agrees.cache_clear()


def test_the_fused_kernel_takes_any_batching_and_leaves_the_weights(fusing):
  calls, query, key, value, masks = fusing
  exact = [it.astype(np.float32) for it in (key, value)]
  expected = jax.vmap(lambda it: attention.attend(query, *exact, it))(masks)
  assert not calls  # It has no float32.
  # Only the masks have the axis, as in a screen, and not in first place.
  found = jax.jit(
    jax.vmap(lambda it: attention.attend(query, key, value, it), in_axes=1)
  )(masks.swapaxes(0, 1))
  assert calls[-1] == 3
  for ours, theirs in zip(found, expected, strict=True):
    np.testing.assert_allclose(ours, theirs, atol=0.03)

  def slope(*rest):
    return jax.grad(lambda it: attention.attend(it, *rest, masks[0])[0].sum())

  np.testing.assert_allclose(
    slope(key, value)(query), slope(*exact)(query), atol=0.05
  )


@pytest.mark.parametrize(("capability", "fused"), [(8.9, False), (9.0, True)])
def test_wide_heads_are_fused_from_hopper_on_and_never_warn(
  fusing, monkeypatch, caplog, capability, fused
):
  monkeypatch.setattr(devices, "compute_capability", lambda: capability)
  wide = jnp.ones((64, 1, 256), jnp.bfloat16)
  attention.attend(wide, wide, wide)
  assert bool(fusing[0]) == fused
  assert not caplog.text


@pytest.mark.parametrize("fault", ["differ", "head dim", "empty tile"])
def test_a_faulty_kernel_is_named_and_not_used(
  fusing, monkeypatch, caplog, fault
):
  _, query, key, value, masks = fusing
  kernel = jax.nn.dot_product_attention

  def faulty(*arguments, mask, implementation):
    if fault == "head dim":
      raise NotImplementedError("The head dim must be a multiple of 8")
    if fault == "empty tile":
      has_maximum = mask[..., :32].any(axis=-1).swapaxes(1, 2)[..., None]
      return jnp.where(has_maximum, kernel(*arguments, mask=mask), jnp.nan)
    return kernel(*arguments)  # It forgets the mask.

  monkeypatch.setattr(jax.nn, "dot_product_attention", faulty)
  mixed, _ = attention.attend(query, key, value, masks[0])
  np.testing.assert_array_equal(
    mixed, attention._mix(query, key, value, masks[0])
  )
  assert ("head dim" if fault == "head dim" else "differ") in caplog.text
