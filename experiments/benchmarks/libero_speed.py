"""CPU time for a control step, ours beside the original LIBERO's."""

from collections.abc import Callable
import contextlib
import pathlib
import statistics
import time
from typing import NamedTuple

import numpy as np
import psutil

from vlatrace_jax import policy as policy_lib
from vlatrace_jax.envs.libero import suite as suite_lib
from vlatrace_jax.envs.libero.original import launcher
from vlatrace_jax.envs.rendering import pool
from vlatrace_jax.experiments.benchmarks import stages
from vlatrace_jax.interventions import building
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import rollout

TASK = 0
REPEATS = 3

_REPLANS = 3
_STEPS_WITH_CAMERAS, _STEPS_WITHOUT = 20, 60


class Comparison(NamedTuple):
  """CPU seconds for one step of one episode, each the median of `REPEATS`."""

  original: float
  ours: float


def with_cameras(
  python: pathlib.Path, suite: suite_lib.Suite, policy: policy_lib.Policy
) -> Comparison:
  """Our whole rollout loop, policy included, against the original's steps."""
  actor = acting.Actor(policy)
  steps = _REPLANS * policy.description.replan_steps
  with contextlib.closing(suite.open([TASK], physics="mujoco")) as environment:
    episodes = _one_for_each_slot(suite, environment.slots, policy)

    def roll_out(steps: int = steps) -> int:
      rounds = rollout.run(
        actor, suite, environment, episodes, seed=0, max_steps=steps
      )
      return sum(result.steps for finished, _ in rounds for result in finished)

    roll_out(1)  # Compiles the policy and starts the renderers.
    gl = pool.find_backend(pool.requested_backend())["backend"]
    script = _script(_STEPS_WITH_CAMERAS)
    return _compare(
      lambda: launcher.time_steps(python, suite, TASK, script, gl), roll_out
    )


def profile(
  suite: suite_lib.Suite, actor: acting.Actor, physics: str
) -> stages.Profile:
  """Measures where our loop's time goes, at an engine's default batch size."""
  policy = actor.policy
  with contextlib.closing(suite.open([TASK], physics=physics)) as environment:
    episodes = _one_for_each_slot(suite, environment.slots, policy)
    steps = _REPLANS * policy.description.replan_steps
    return stages.profile(actor, suite, environment, episodes, steps)


def without_cameras(python: pathlib.Path, suite: suite_lib.Suite) -> Comparison:
  """The same actions on both sides, with the state and goal read every step."""
  script = _script(_STEPS_WITHOUT)
  with contextlib.closing(suite.open([TASK], physics="mujoco")) as environment:
    slots = range(environment.slots)

    def roll_out() -> int:
      for slot in slots:
        environment.reset(slot, TASK, 0)
      steps = 0
      for action in script:
        batch = np.tile(action, (environment.slots, 1, 1))
        steps += environment.step(
          batch, np.ones(environment.slots, int)
        ).steps.sum()
        environment.observe(slots, ())
      return steps

    return _compare(
      lambda: launcher.time_steps(python, suite, TASK, script, None), roll_out
    )


def _one_for_each_slot(
  suite: suite_lib.Suite, slots: int, policy: policy_lib.Policy
) -> list[rollout.Episode]:
  baseline = building.parse("baseline", policy.description.stack)
  trials = suite.trials(TASK)
  return [
    rollout.Episode(baseline, TASK, slot % trials) for slot in range(slots)
  ]


def _compare(
  original: Callable[[], float], roll_out: Callable[[], int]
) -> Comparison:
  theirs, ours = [], []
  for _ in range(
    REPEATS
  ):  # In turn, so that other load on the machine hits both sides.
    theirs.append(original())
    started = _cpu_seconds()
    steps = roll_out()
    ours.append((_cpu_seconds() - started) / steps)
  return Comparison(statistics.median(theirs), statistics.median(ours))


def _cpu_seconds() -> float:
  """Returns the time of all our threads and rendering processes."""
  children = psutil.Process().children(recursive=True)
  return time.process_time() + sum(
    sum(child.cpu_times()[:2]) for child in children
  )


def _script(steps: int) -> np.ndarray:
  """Lowers the hand among the objects, wandering, and closes it halfway."""
  actions = np.random.RandomState(0).uniform(-0.3, 0.3, (steps, 7))
  actions[:, 2] -= 0.4
  actions[:, 6] = np.where(np.arange(steps) < steps // 2, -1, 1)
  return actions
