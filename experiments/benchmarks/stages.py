"""Where a rollout's time goes, and how much of an accelerator it uses."""

import collections
from collections.abc import Callable, Iterator, Sequence
import contextlib
import functools
import time
from typing import Any
from unittest import mock

import jax

from vlatrace_jax import devices
from vlatrace_jax import env
from vlatrace_jax import observations
from vlatrace_jax.experiments.benchmarks import flops
from vlatrace_jax.interventions import conditions
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import rollout

# Dense bfloat16 TFLOP/s of one JAX device, as NVIDIA and Google state them.
# The first whose name is part of a device's kind counts.
_PEAKS = {
  "H100 PCIe": 756,
  "H100 NVL": 835,
  "H100": 989,
  "H200 NVL": 835,
  "H200": 989,
  "A100": 312,
  "TPU v4": 275,
  "TPU v5 lite": 197,
  "TPU v5": 459,
  "TPU v6 lite": 918,
}
_OF_WORLDS = {
  "step": "physics",
  **dict.fromkeys(["observe", "look", "look_with_masks"], "rendering"),
}


def profile(
  actor: acting.Actor,
  suite: env.Suite,
  world: env.Env,
  episodes: Sequence[rollout.Episode],
  max_steps: int,
) -> str:
  """Plays some episodes with every stage waited for, and then as usual.

  Args:
    actor: The policy.
    suite: The tasks.
    world: Their scene.
    episodes: What to play.
    max_steps: For how long.

  Returns:
    Each stage's share of the first, and what overlapping them gains.
  """

  def play(count: int = len(episodes)) -> tuple[float, int]:
    started, replan = time.perf_counter(), actor.description.replan_steps
    rounds = rollout.run(
      actor, suite, world, episodes[:count], seed=0, max_steps=max_steps
    )
    calls = sum(-(-it.steps // replan) for ended, _ in rounds for it in ended)
    return time.perf_counter() - started, calls

  play(1)  # Compiles, and starts the renderers.
  with _one_stage_at_a_time(actor, world) as seconds:
    serial, _ = play()
  seconds["host"] = serial - sum(seconds.values())
  overlapped, calls = play()
  text = ", ".join(
    f"{stage} {seconds[stage] / serial:.0%}"
    for stage in ("physics", "rendering", "policy", "host")
  )
  text = f"Stages: {text}. Overlapped, they take {overlapped / serial:.0%}."
  seen = world.observe([0], actor.description.cameras)
  frame = observations.Frame.from_stacked(
    instruction=suite.tasks[episodes[0].task].instruction,
    cameras=actor.description.cameras,
    images=seen.images[0],
    state=seen.state[0],
  )
  query = acting.Query(
    frame=frame,
    condition=conditions.parse("baseline", actor.description.stack),
    noise_seed=acting.noise_seed(0, "", 0, 0, 0),
  )
  return text + of_peak(calls * arithmetic(actor, query) / overlapped)


def arithmetic(actor: acting.Actor, query: acting.Query) -> int:
  """Returns the FLOPs of one episode's call."""
  policy, removed = actor.policy, query.condition.knockout

  def call(weights: Any, inputs: Any) -> jax.Array:
    context, _ = policy.encode(weights, inputs, removed)
    noise = acting.noise(query.noise_seed, actor.description.noise_shape)
    return policy.decode(weights, context, noise, removed)[0]

  return flops.count(call, policy.weights, actor.inputs(query.shown))


def of_peak(flops_per_second: float) -> str:
  """Says what share of the accelerators' peak a rate is; nothing on a CPU."""
  if jax.default_backend() == "cpu":
    return ""
  kind, count = devices.kind(), jax.local_device_count()
  rate = flops_per_second / 1e12
  peak = next((it for name, it in _PEAKS.items() if name in kind), None)
  if peak is None:
    return f" {rate:.1f} TFLOP/s; the peak of {kind} is not known here."
  return (
    f" {rate:.1f} TFLOP/s is {rate / peak / count:.1%} of the bfloat16 peak of "
    f"{count} x {kind}."
  )


@contextlib.contextmanager
def _one_stage_at_a_time(
  actor: acting.Actor, world: env.Env
) -> Iterator[dict[str, float]]:
  seconds: dict[str, float] = collections.defaultdict(float)
  running: list[str] = []

  def timed(stage: str, work: Callable, *given: Any, **options: Any) -> Any:
    running.append(stage)
    started = time.perf_counter()
    result = jax.block_until_ready(work(*given, **options))
    running.pop()
    if not running:  # One method may call another.
      seconds[stage] += time.perf_counter() - started
    return result

  def finished(stage: str, start: Callable, *given: Any, **options: Any) -> Any:
    result = timed(stage, lambda: start(*given, **options)())
    return lambda: result

  methods = [
    *((world, name, timed, stage) for name, stage in _OF_WORLDS.items()),
    (world, "observe_later", finished, "rendering"),
    (actor, "start", finished, "policy"),
    (actor, "start_on_device", finished, "policy"),
  ]
  with contextlib.ExitStack() as patches:
    for owner, name, wrap, stage in methods:
      if hasattr(owner, name):
        wrapped = functools.partial(wrap, stage, getattr(owner, name))
        patches.enter_context(mock.patch.object(owner, name, wrapped))
    yield seconds
