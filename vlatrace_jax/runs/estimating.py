"""What sweeps would cost, from a few steps on this machine."""

import contextlib
import time
from typing import NamedTuple

import jax
import psutil

from vlatrace_jax.runs import plan as plan_lib
from vlatrace_jax.runs import study as study_lib
from vlatrace_jax.runtime import rollout
from vlatrace_jax.storage import store

_TIMED_REPLANS = 2


class Work(NamedTuple):
  """The size of a sweep in one shard.

  Attributes:
    episodes: All that it asks for.
    new_episodes: Those that it would run.
    max_steps: Their steps, if each runs to its limit.
  """

  episodes: int
  new_episodes: int
  max_steps: int


class Speed(NamedTuple):
  """What one sweep was measured to need.

  Attributes:
    seconds_per_step: For one episode, in a full batch.
    host_bytes: The memory of this process and its workers.
    device_bytes: The peak on an accelerator, if there is one.
  """

  seconds_per_step: float
  host_bytes: int
  device_bytes: int | None


class WorkCounter:
  """Counts the work of sweeps in turn. Later ones reuse earlier episodes."""

  def __init__(self) -> None:
    self._done: dict[object, set[store.Key]] = {}

  def add(self, study: study_lib.Study, plan: plan_lib.Plan) -> Work:
    """Returns the work of the next sweep."""
    if study.folder not in self._done:
      self._done[study.folder] = set(store.read(study.folder).entries)
    done = self._done[study.folder]
    keys = list(filter(study.own_shard.holds, plan.keys()))
    new = [key for key in keys if key not in done]
    done.update(new)
    limits = {part.name: part.max_steps for part in plan.suites}
    return Work(
      episodes=len(keys),
      new_episodes=len(new),
      max_steps=sum(limits[key.suite] for key in new),
    )


def measure_speed(plan: plan_lib.Plan, slots: int | None) -> Speed:
  """Times a few replans of a sweep's first scene, and stores nothing."""
  part = plan.suites[0]
  actor = plan.actors[part.name]
  tasks = part.suite.group_by_scene(part.tasks)[0]
  episode = plan.episode(next(plan.keys())._replace(task=tasks[0]))
  steps = min(_TIMED_REPLANS * actor.description.replan_steps, part.max_steps)
  environment = plan.open_environment(part, tasks, slots)

  def roll_out(count: int, max_steps: int) -> int:
    rounds = rollout.run(
      actor,
      part.suite,
      environment,
      [episode] * count,
      seed=0,
      max_steps=max_steps,
    )
    return sum(result.steps for finished, _ in rounds for result in finished)

  with contextlib.closing(environment):
    roll_out(count=1, max_steps=1)  # Compile before timing.
    started = time.perf_counter()
    steps_taken = roll_out(count=environment.slots, max_steps=steps)
    seconds = time.perf_counter() - started
    processes = [psutil.Process(), *psutil.Process().children()]
    host_bytes = sum(process.memory_info().rss for process in processes)
  device_memory = jax.local_devices()[0].memory_stats() or {}
  return Speed(
    seconds_per_step=seconds / max(1, steps_taken),
    host_bytes=host_bytes,
    device_bytes=device_memory.get("peak_bytes_in_use"),
  )
