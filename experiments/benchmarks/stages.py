"""Where a rollout's time goes, and how much of an accelerator it uses."""

import collections
from collections.abc import Callable, Iterator, Sequence
import contextlib
import functools
import time
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

from vlatrace_jax import devices
from vlatrace_jax import env
from vlatrace_jax import observations
from vlatrace_jax.experiments.benchmarks import flops
from vlatrace_jax.interventions import building
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import querying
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
_STAGES = ("physics", "rendering", "policy", "host")
_STAGE_OF_METHOD = {
  "step": "physics",
  **dict.fromkeys(["observe", "look", "look_with_masks"], "rendering"),
}


class Profile(NamedTuple):
  """Where the time of some episodes went.

  Attributes:
    shares: Each stage's share of the time, when each is waited for.
    overlapped: The time that they take in a sweep, as a share of their sum.
    steps_per_second: Control steps, over all episodes, when stages overlap.
    flops_per_second: The policy's arithmetic then.
  """

  shares: dict[str, float]
  overlapped: float
  steps_per_second: float
  flops_per_second: float

  def describe(self) -> str:
    """Returns the shares, and on an accelerator that of its peak."""
    shares = ", ".join(
      f"{name} {share:.0%}" for name, share in self.shares.items()
    )
    return (
      f"Stages: {shares}. Overlapped, they take {self.overlapped:.0%}."
      + of_peak(self.flops_per_second)
    )


def profile(
  actor: acting.Actor,
  suite: env.Suite,
  environment: env.Env,
  episodes: Sequence[rollout.Episode],
  max_steps: int,
) -> Profile:
  """Runs some episodes with every stage waited for, and then as usual."""

  def roll_out(count: int = len(episodes)) -> tuple[float, np.ndarray]:
    """Returns the seconds taken, and each episode's steps."""
    started = time.perf_counter()
    rounds = rollout.run(
      actor, suite, environment, episodes[:count], seed=0, max_steps=max_steps
    )
    steps = [result.steps for finished, _ in rounds for result in finished]
    return time.perf_counter() - started, np.array(steps)

  roll_out(1)  # Compiles, and starts the renderers.
  with _one_stage_at_a_time(actor, environment) as seconds:
    serial, _ = roll_out()
  seconds["host"] = serial - sum(seconds.values())
  overlapped, steps = roll_out()
  calls = np.ceil(steps / actor.description.replan_steps).sum()
  observation = environment.observe([0], actor.description.cameras)
  query = baseline_query(
    actor,
    instruction=suite.tasks[episodes[0].task].instruction,
    images=observation.images[0],
    state=observation.state[0],
  )
  return Profile(
    shares={stage: seconds[stage] / serial for stage in _STAGES},
    overlapped=overlapped / serial,
    steps_per_second=steps.sum() / overlapped,
    flops_per_second=calls * arithmetic(actor, query) / overlapped,
  )


def baseline_query(
  actor: acting.Actor,
  *,
  instruction: str,
  images: np.ndarray,
  state: np.ndarray,
) -> querying.Query:
  """Returns a request for actions, with no intervention."""
  frame = observations.Frame.from_stacked(
    instruction=instruction,
    cameras=actor.description.cameras,
    images=images,
    state=state,
  )
  return querying.Query(
    frame=frame,
    condition=building.parse("baseline", actor.description.stack),
    noise_seed=querying.noise_seed(0, "", 0, 0, 0),
  )


def arithmetic(actor: acting.Actor, query: querying.Query) -> int:
  """Returns the FLOPs of one episode's call."""
  policy, knockout = actor.policy, query.condition.knockout

  def call(weights: Any, inputs: Any) -> jax.Array:
    context, _ = policy.encode(weights, inputs, knockout)
    noise = querying.noise(query.noise_seed, actor.description.noise_shape)
    return policy.decode(weights, context, noise, knockout)[0]

  return flops.count(call, policy.weights, actor.inputs(query.shown))


def of_peak(flops_per_second: float) -> str:
  """Says what share of the accelerators' peak a rate is; nothing on a CPU."""
  if jax.default_backend() == "cpu":
    return ""
  kind, count = devices.kind(), jax.local_device_count()
  rate = flops_per_second / 1e12
  peak = next((peak for name, peak in _PEAKS.items() if name in kind), None)
  if peak is None:
    return f" {rate:.1f} TFLOP/s; the peak of {kind} is not known here."
  return (
    f" {rate:.1f} TFLOP/s is {rate / peak / count:.1%} of the bfloat16 peak of "
    f"{count} x {kind}."
  )


@contextlib.contextmanager
def _one_stage_at_a_time(
  actor: acting.Actor, environment: env.Env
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
    """Like `timed`, for a method that returns a function to wait with."""
    result = timed(stage, lambda: start(*given, **options)())
    return lambda: result

  methods = [
    *(
      (environment, name, timed, stage)
      for name, stage in _STAGE_OF_METHOD.items()
    ),
    (environment, "observe_later", finished, "rendering"),
    (actor, "start", finished, "policy"),
    (actor, "start_on_device", finished, "policy"),
  ]
  with contextlib.ExitStack() as patches:
    patches.enter_context(
      mock.patch.object(
        type(environment), "steps_on_any_thread", False, create=True
      )
    )
    for owner, name, wrap, stage in methods:
      if hasattr(owner, name):
        wrapped = functools.partial(wrap, stage, getattr(owner, name))
        patches.enter_context(mock.patch.object(owner, name, wrapped))
    yield seconds
