"""Full-size policies' speed, with random weights made on the device."""

from collections.abc import Iterator, Sequence
import dataclasses
import time
from typing import Any

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import acting
from vlatrace_jax import errors
from vlatrace_jax import knockout
from vlatrace_jax import models
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import tokens
from vlatrace_jax.experiments.benchmarks import flops
from vlatrace_jax.models import base
from vlatrace_jax.models import named_weights
from vlatrace_jax.models.openvla import network as openvla
from vlatrace_jax.models.openvla import synthetic
from vlatrace_jax.models.pi05 import network as pi05

FAMILIES = ("pi05", "openvla")

# Dense bfloat16 FLOP/s, from the makers' data sheets, by a part of the name.
_PEAKS = {"H100 80GB HBM3": 989e12, "H200": 989e12, "A100": 312e12}
_REPEATS = 5


def at_full_size(family: str) -> tuple[Any, Any, tuple[Any, ...]]:
  """Returns a policy without weights, their shapes, and one row for it."""
  config: Any = pi05.FULL_SIZE
  build: Any = pi05.Network
  sizes, cameras, noise = config.language, 2, (10, config.action_width)
  if family == "openvla":
    config, build = openvla.Config(synthetic.FULL_SIZE, 32000), openvla.Network
    sizes, cameras, noise = config.backbone.language, 1, (0, 0)
  stack = knockout.Stack(sizes.depth, sizes.heads, frozenset())
  policy: Any = base.Policy(base.Weights(lambda: (None, "")))
  policy.description = dataclasses.replace(
    models.load().description, stack=stack, noise_shape=noise, light=False
  )
  skeleton = nnx.eval_shape(lambda: build(config, rngs=nnx.Rngs(0)))
  shapes = {
    name: jax.ShapeDtypeStruct(
      it.shape, named_weights.dtype_of(name, "bfloat16")
    )
    for name, it in named_weights.of(skeleton).items()
  }
  words = np.full(32, tokens.Role.INSTRUCTION, np.int32)
  pictures = np.zeros((cameras, 224, 224, 3), np.uint8)
  inputs = policy_lib.Inputs(pictures, words, words)
  row = (inputs, knockout.none(stack), acting.moment(0, "", 0, 0, 0))
  return policy, named_weights.fill(skeleton, shapes), row


def measure(batch_sizes: Sequence[int] = (1, 16, 64)) -> Iterator[str]:
  """Yields a line for each family and batch size."""
  if jax.default_backend() == "cpu":
    raise errors.UserError(
      "The throughput part needs an accelerator. On a CPU, use full_size."
    )
  device = jax.devices()[0]
  peak = next((v for k, v in _PEAKS.items() if k in device.device_kind), None)
  yield f"{device.device_kind}, bfloat16. The median of {_REPEATS} calls."
  for family in FAMILIES:
    policy, shapes, row = at_full_size(family)
    weights = jax.tree.map(lambda it: _random(it.shape, it.dtype), shapes)
    program = acting.Actor(policy).program
    for size in batch_sizes:
      batch = jax.tree.map(lambda it, n=size: np.stack([it] * n), row)
      times = []
      for _ in range(1 + _REPEATS):
        started = time.perf_counter()
        jax.block_until_ready(program(weights, *batch))
        times.append(time.perf_counter() - started)
      seconds = float(np.median(times[1:]))
      speed = flops.count(program, weights, *batch) / seconds
      yield (
        f"{family}, batch {size}: {1000 * seconds / size:.1f} ms an episode, "
        f"{speed / 1e12:.0f} TFLOP/s"
        + (f", {speed / peak:.0%} of the peak." if peak else ".")
      )
    del weights


@jax.jit(static_argnums=(0, 1))
def _random(shape: tuple[int, ...], dtype: Any) -> jax.Array:
  # Cheap to compile, and as costly to multiply as real weights: zeros are not.
  places = sum(
    (2 * axis + 1.3) * jax.lax.broadcasted_iota(jnp.float32, shape, axis)
    for axis in range(len(shape))
  )
  return (0.02 * jnp.sin(places * places % 997.0)).astype(dtype)
