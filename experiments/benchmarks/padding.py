"""A full-size π0.5 call, beside the same weights in openpi's padded layout."""

from collections.abc import Iterator
import functools
import statistics
import time
from typing import Any, NamedTuple

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import knockout
from vlatrace_jax import policy
from vlatrace_jax import precision
from vlatrace_jax import sites
from vlatrace_jax import tokens
from vlatrace_jax.experiments.benchmarks import flops
from vlatrace_jax.experiments.benchmarks import process
from vlatrace_jax.experiments.benchmarks import stages
from vlatrace_jax.models import named_weights
from vlatrace_jax.models.pi05 import network
from vlatrace_jax.runtime import batching

# Cameras and text slots. openpi's third camera is black and masked.
LAYOUTS = {"openpi's": (3, 200), "ours": (2, 32)}

_WORDS, _HORIZON, _REPEATS, _ROWS_ON_ACCELERATORS = 24, 10, 2, 32


class Call(NamedTuple):
  """One layout's figures, for one row.

  Attributes:
    actions: Its result.
    flops: Its matrix arithmetic.
    seconds: The median time of `encode`, and of `decode`.
  """

  actions: np.ndarray
  flops: int
  seconds: list[float]


def lines(dtype: str) -> Iterator[str]:
  """Times both layouts in turn, in a fresh process."""
  yield f"A call of full-size π0.5 in {dtype}, with random weights:"
  yield from process.run_fresh(_describe, dtype)


def measure(config: network.Config, dtype: str) -> dict[str, Call]:
  """Returns the figures of each of `LAYOUTS`."""
  weights = _random_weights(config, dtype)
  rows = 1 if jax.default_backend() == "cpu" else _ROWS_ON_ACCELERATORS
  stack = knockout.Stack(
    config.language.depth, config.language.heads, frozenset()
  )
  noise = np.random.default_rng(0).standard_normal(
    (_HORIZON, config.action_width), np.float32
  )
  encode, decode = (
    jax.jit(functools.partial(batching.for_each_row, function))
    for function in (_encode, _decode)
  )
  times: dict[str, list[np.ndarray]] = {name: [] for name in LAYOUTS}
  found = {}
  for _ in range(_REPEATS):
    for name, layout in LAYOUTS.items():
      inputs, blocked, drawn = jax.tree.map(
        lambda leaf: np.stack([leaf] * rows),
        (_inputs(config, *layout), knockout.none(stack), noise),
      )
      shaped = jax.eval_shape(encode, weights, inputs, blocked)
      first = encode.lower(weights, inputs, blocked).compile()
      second = decode.lower(weights, shaped, drawn, blocked).compile()
      clock = [time.perf_counter()]
      context = jax.block_until_ready(first(weights, inputs, blocked))
      clock.append(time.perf_counter())
      actions = np.asarray(second(weights, context, drawn, blocked))
      times[name].append(np.diff([*clock, time.perf_counter()]) / rows)
      spent = flops.count(encode, weights, inputs, blocked)
      spent += flops.count(decode, weights, context, drawn, blocked)
      medians = [
        statistics.median(stage) for stage in np.transpose(times[name])
      ]
      found[name] = Call(actions[0], spent // rows, medians)
  return found


def _describe(dtype: str) -> list[str]:
  found = measure(network.FULL_SIZE, dtype)
  padded, ours = found.values()
  by_layout = [
    f"{name:<9}{sum(call.seconds):>8.3f} s, {call.flops / 1e12:.2f} TFLOP. "
    f"Stages: prefix {call.seconds[0] / sum(call.seconds):.0%}, denoising "
    f"{call.seconds[1] / sum(call.seconds):.0%}."
    for name, call in found.items()
  ]
  # Every device would do as much.
  rate = jax.local_device_count() * ours.flops / sum(ours.seconds)
  return [
    *by_layout,
    f"{sum(padded.seconds) / sum(ours.seconds):.2f}x. Actions differ by "
    f"{np.abs(padded.actions - ours.actions).max():.0e} at most."
    + stages.of_peak(rate),
  ]


def _encode(weights: Any, inputs: policy.Inputs, blocked: Any) -> Any:
  return weights.encode(inputs, sites.Hooks(blocked))[0]


def _decode(weights: Any, context: Any, noise: Any, blocked: Any) -> Any:
  return weights.decode(context, noise, sites.Hooks(blocked))[0]


def _inputs(config: network.Config, cameras: int, slots: int) -> policy.Inputs:
  rng, size = np.random.default_rng(0), config.vision.image_size
  images = np.zeros((cameras, size, size, 3), np.uint8)
  images[:2] = rng.integers(256, size=(2, size, size, 3))
  ids = np.zeros(slots, np.int32)
  ids[:_WORDS] = rng.integers(config.vocabulary, size=_WORDS)
  roles = np.full(slots, tokens.Role.PADDING, np.int32)
  roles[:_WORDS] = tokens.Role.INSTRUCTION
  return policy.Inputs(images, ids, roles)


def _random_weights(config: network.Config, dtype: str) -> network.Network:
  skeleton = nnx.eval_shape(lambda: network.Network(config, rngs=nnx.Rngs(0)))
  # Drawing three billion values would take longer than the calls.
  pool = np.random.default_rng(0).standard_normal(1_000_003, np.float32)
  pool *= config.language.width**-0.5
  weights = {}
  for name, blank in named_weights.of(skeleton).items():
    held = jnp.dtype(named_weights.dtype_of(name, dtype))
    array = precision.aligned_empty(blank.shape, held)
    flat, values = array.reshape(-1), pool.astype(held)
    for start in range(0, flat.size, pool.size):
      flat[start : start + pool.size] = values[: flat.size - start]
    weights[name] = precision.hold(array)
  return named_weights.fill(skeleton, weights)
