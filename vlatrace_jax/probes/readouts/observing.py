"""Rolls out the baseline, and keeps frames beside what the simulator knows."""

import contextlib
import dataclasses
import functools
import logging
import math
from typing import Any, cast

import numpy as np

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax.runs import plan as plan_lib
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import rollout

_Row = dict[str, Any]

_log = logging.getLogger(__name__)


def observe(
  plan: plan_lib.Plan, frames: int, slots: int | None
) -> dict[str, np.ndarray]:
  """Returns the arrays of `observations.npz`, each with a row for each frame.

  Args:
    plan: Of the baseline in one suite.
    frames: The most that an episode gives. All episodes give the same steps,
      since steps that were spread over each would give away how long it lasts.
    slots: Episodes that run at once.
  """
  (part,), (actor,) = plan.suites, plan.actors.values()
  replan_steps = actor.description.replan_steps
  stride = replan_steps * math.ceil(part.max_steps / replan_steps / frames)
  keys = list(plan.keys())
  _log.info("Recording %d baseline episodes.", len(keys))
  kept: dict[tuple[int, int], list[_Row]] = {}

  def keep(
    environment: env.Env,
    start: tuple[int, int],
    step: int,
    query: acting.Query,
  ) -> None:
    if step % stride == 0:
      row = _inputs(query, actor) | _truth(
        part.suite, start[0], environment, query
      )
      kept.setdefault(start, []).append(row | {"step": step})

  for tasks in part.suite.group_by_scene(part.tasks):
    environment = plan.open_environment(part, tasks, slots)
    episodes = [
      dataclasses.replace(
        plan.episode(key),
        observers=(
          functools.partial(keep, environment, (key.task, key.trial)),
        ),
      )
      for key in keys
      if key.task in tasks
    ]
    with contextlib.closing(environment):
      for finished, _ in rollout.run(
        actor,
        part.suite,
        environment,
        episodes,
        seed=plan.settings["seed"],
        max_steps=part.max_steps,
      ):
        for result in finished:
          task, trial = result.episode.task, result.episode.trial
          for row in kept.get((task, trial), ()):
            row |= {
              "task": task,
              "trial": trial,
              "outcome": result.outcome,
              "episode_steps": result.steps,
            }
  rows = [row for start in sorted(kept) for row in kept[start]]
  if not rows:
    raise errors.UserError(f"No episode of {part.name} could be started.")
  return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def _inputs(query: acting.Query, actor: acting.Actor) -> _Row:
  return {
    "instruction": query.frame.instruction,
    "images": query.frame.stacked(actor.description.cameras),
    "state": np.array(query.frame.state),
    "noise_seed": query.noise_seed,
  }


def _truth(
  suite: env.Suite, task: int, environment: env.Env, query: acting.Query
) -> _Row:
  """Returns what the simulator knows of a query's frame."""
  assert query.slot is not None
  # The state that a policy is fed may be the pose that it commanded.
  measured = environment.observe([query.slot], ()).state[0]
  row: _Row = {"measured_state": np.array(measured)}
  target = None
  if isinstance(suite, env.ProbedSuite):
    target = env.targets(suite, task)[0]
    row["target"] = suite.scenery(task).things[target]
  if hasattr(environment, "inspect"):
    known = cast(env.InspectableEnv, environment).inspect(query.slot)
    row["holding"] = bool(known.holding)
    if target is not None:
      row["target_position"] = np.array(known.positions[target], float)
  return row
