"""How fast full-size policies run, alone and in LIBERO on each engine."""

from collections.abc import Callable, Iterator
import contextlib
import functools
import time
from typing import Any
from unittest import mock

import jax
import numpy as np

from vlatrace_jax import devices
from vlatrace_jax import policy as policy_lib
from vlatrace_jax.envs.libero import catalog
from vlatrace_jax.envs.physics import engines
from vlatrace_jax.experiments.benchmarks import libero_speed
from vlatrace_jax.experiments.benchmarks import random_policies
from vlatrace_jax.experiments.benchmarks import stages
from vlatrace_jax.experiments.selftests import checking
from vlatrace_jax.experiments.selftests import libero
from vlatrace_jax.models.openvla import network as openvla_network
from vlatrace_jax.models.openvla import synthetic as openvla_sizes
from vlatrace_jax.models.pi05 import network as pi05_network
from vlatrace_jax.runtime import acting

_OPENVLA = openvla_network.Config(openvla_sizes.FULL_SIZE, pieces=32_000)
# What builds each policy, and the bytes of its weights.
FULL_SIZE: dict[str, tuple[Callable[[], policy_lib.Policy], float]] = {
  "pi05": (
    lambda: random_policies.pi05(pi05_network.FULL_SIZE, "bfloat16"),
    6.8e9,
  ),
  "openvla": (lambda: random_policies.openvla(_OPENVLA, "bfloat16"), 15.1e9),
}
_TIMED_CALLS = 4


def checks(options: checking.Options) -> Iterator[checking.Check]:
  """Yields a timing of each family. Slowness is no failure."""
  for family in FULL_SIZE:
    yield checking.Check(
      f"speed/{family}", functools.partial(_check, options, family)
    )


def measure(
  options: checking.Options, policy: policy_lib.Policy
) -> checking.Outcome:
  """Times a policy alone and, given LIBERO's files, in the whole loop."""
  actor = acting.Actor(policy)
  alone = _time_alone(actor)
  measurements, notes = list(alone.measurements), list(alone.notes)
  try:
    suite = libero.load_suite(options)
  except checking.NotApplicableError:
    notes.append("Stages and engines are not timed without LIBERO's files.")
    return checking.Outcome(measurements, notes)

  rates = {}
  for physics in _candidate_engines():
    with _counting_cuda_graphs(physics) as graphs:
      profile = libero_speed.profile(suite, actor, physics)
    rates[physics] = profile.steps_per_second
    measurements.append(
      checking.Measurement(f"steps a second on {physics}", rates[physics])
    )
    notes.append(f"On {physics}: {profile.describe()}")
    if graphs:
      notes.append(
        f"Warp recorded {len(graphs)} CUDA graphs. One or two are needed; with "
        "more, its buffers move between steps, and recording slows it down."
      )
  fastest = max(rates, key=rates.__getitem__)
  notes.append(
    f"--physics={fastest} is the fastest engine here."
    if len(rates) > 1
    else f"--physics={fastest} is the only engine that suits this machine."
  )
  return checking.Outcome(measurements, notes)


def _check(options: checking.Options, family: str) -> checking.Outcome:
  if jax.default_backend() == "cpu":
    raise checking.NotApplicableError(
      "It needs an accelerator. `vlatrace benchmark` measures a CPU."
    )
  build, weight_bytes = FULL_SIZE[family]
  free = (devices.free_bytes() or np.inf) * jax.local_device_count()
  if weight_bytes > 0.8 * free:
    raise checking.NotApplicableError(
      f"Its weights take {weight_bytes / 1e9:.0f} GB, and {free / 1e9:.0f} GB "
      "are free."
    )
  policy = build()
  try:
    return measure(options, policy)
  finally:
    policy.release()
    jax.clear_caches()  # Traced programs hold the actor, and so the weights.


def _time_alone(actor: acting.Actor) -> checking.Outcome:
  shape = (len(actor.description.cameras), 256, 256, 3)
  query = stages.baseline_query(
    actor,
    instruction=catalog.tasks(libero.SUITE)[libero.TASK].instruction,
    images=np.random.RandomState(0).randint(0, 256, shape, np.uint8),
    state=np.zeros(8),
  )
  (actions,) = actor.act([query])  # Compiles, and may lower the batch size.
  if not np.isfinite(actions).all():
    raise FloatingPointError("The policy's actions are not finite.")
  rows = actor.batch_size * len(actor.devices)
  started = time.perf_counter()
  # As in a sweep, each batch is prepared while the one before it runs.
  for finish in [actor.start([query] * rows) for _ in range(_TIMED_CALLS)]:
    finish()
  seconds = (time.perf_counter() - started) / (_TIMED_CALLS * rows)
  peak = stages.of_peak(stages.arithmetic(actor, query) / seconds)
  return checking.Outcome(
    [checking.Measurement("ms for an episode's call", 1000 * seconds)],
    [f"Alone, in batches of {actor.batch_size}.{peak}"],
  )


def _candidate_engines() -> list[str]:
  """Returns `mujoco`, and the engine that would run on the accelerator."""
  if devices.on_cuda():
    return ["mujoco"] if engines.try_warp() else ["mujoco", "warp"]
  return ["mujoco", "mjx"] if jax.default_backend() == "tpu" else ["mujoco"]


@contextlib.contextmanager
def _counting_cuda_graphs(physics: str) -> Iterator[list[Any]]:
  """Yields a list that gains an item whenever Warp records a graph."""
  if physics != "warp":
    yield []
    return
  from vlatrace_jax.envs import warp_setup

  capture = warp_setup.warp.ScopedCapture
  with mock.patch.object(
    warp_setup.warp, "ScopedCapture", side_effect=capture
  ) as spy:
    yield spy.call_args_list
