"""Rolls out the baseline, and keeps frames beside what the simulator knows."""

import math
from typing import Any, cast

import numpy as np

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax.probes import baseline_frames
from vlatrace_jax.runs import plan as plan_lib
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import querying
from vlatrace_jax.storage import store

_Row = dict[str, Any]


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
  kept: dict[tuple[int, int], list[_Row]] = {}

  def keep(
    key: store.Key, environment: env.Env, step: int, query: querying.Query
  ) -> None:
    if step % stride == 0:
      truth = _truth(part.suite, key.task, environment, query)
      row = _inputs(query, actor) | truth | {"step": step}
      kept.setdefault((key.task, key.trial), []).append(row)

  for result in baseline_frames.roll_out(plan, slots, keep):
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


def _inputs(query: querying.Query, actor: acting.Actor) -> _Row:
  return {
    "instruction": query.frame.instruction,
    "images": query.frame.stacked(actor.description.cameras),
    "state": np.array(query.frame.state),
    "noise_seed": query.noise_seed,
  }


def _truth(
  suite: env.Suite, task: int, environment: env.Env, query: querying.Query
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
