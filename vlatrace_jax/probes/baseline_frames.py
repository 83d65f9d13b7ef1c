"""Frames of the baseline's episodes, which open-loop probes record once."""

from collections.abc import Callable, Iterator, Mapping
import contextlib
import dataclasses
import functools
import json
import logging
from typing import Any

import numpy as np

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax import observations
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import building
from vlatrace_jax.runs import plan as plan_lib
from vlatrace_jax.runtime import querying
from vlatrace_jax.runtime import rollout
from vlatrace_jax.runtime import subsample
from vlatrace_jax.storage import folder as folder_lib
from vlatrace_jax.storage import store

FILE = "observations.npz"

Arrays = Mapping[str, np.ndarray]
# Takes an episode's key and environment, the step, and the query at that step.
Observer = Callable[[store.Key, env.Env, int, querying.Query], None]

_log = logging.getLogger(__name__)


class WithMasks(base.Intervention):
  """Changes nothing, but has each frame come with its instance masks."""

  @property
  def needs(self) -> frozenset[base.Need]:
    """See `Intervention`."""
    return frozenset({base.Need.INSTANCE_MASKS})

  def identity(self) -> bool:
    """Returns True, since it has no settings."""
    return True


def settings(plan: plan_lib.Plan, frames: int) -> dict[str, Any]:
  """Returns all that decides the frames, by its option's name."""
  (part,) = plan.suites
  return {
    **plan.settings,
    **plan.suite_settings(part),
    "suite": part.name,
    "tasks": list(part.tasks),
    "trials": part.trials,
    "frames": frames,
    "checkpoint": plan.policies[part.name].digest,
  }


def refuse_changes(folder: folder_lib.Folder, now: Mapping[str, Any]) -> None:
  """Refuses settings other than those of a folder's observations."""
  if changed := errors.changed_flags(folder.manifest.get("settings", {}), now):
    raise errors.UserError(
      f"{folder.path} holds observations that were made otherwise: {changed}. "
      f"Restore that, or choose another {errors.option('output_dir')}."
    )


def roll_out(
  plan: plan_lib.Plan, slots: int | None, observer: Observer
) -> list[rollout.EpisodeResult]:
  """Rolls out a plan of one suite, and stores nothing."""
  (part,), (actor,) = plan.suites, plan.actors.values()
  keys, results = list(plan.keys()), []
  _log.info("Recording %d baseline episodes.", len(keys))
  for tasks in part.suite.group_by_scene(part.tasks):
    environment = plan.open_environment(part, tasks, slots)
    episodes = [
      dataclasses.replace(
        plan.episode(key),
        observers=(functools.partial(observer, key, environment),),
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
        results += finished
  return results


def observe(
  plan: plan_lib.Plan, frames: int, slots: int | None
) -> dict[str, np.ndarray]:
  """Returns the arrays of `FILE`: some frames, spread over each episode."""
  keys = list(plan.keys())
  kept: dict[store.Key, dict[int, querying.Query]] = {key: {} for key in keys}

  def keep(
    key: store.Key, _: env.Env, step: int, query: querying.Query
  ) -> None:
    subsample.keep(kept[key], step, query, most=frames)

  roll_out(plan, slots, keep)
  cameras = plan.description.cameras
  seen = [query for by_step in kept.values() for query in by_step.values()]
  arrays = {
    "instruction": np.array([query.frame.instruction for query in seen]),
    "images": np.array([query.frame.stacked(cameras) for query in seen]),
    "state": np.array([query.frame.state for query in seen]),
    # The file format's name for a noise seed.
    "moment": np.array([query.noise_seed for query in seen]),
  }
  if plan.conditions[0].needs_instance_masks:
    arrays["masks"] = np.array([query.scene.masks for query in seen])
    arrays["instances"] = np.array(
      [json.dumps(query.scene.instances) for query in seen]
    )
  return arrays


def queries(seen: Arrays, plan: plan_lib.Plan) -> Iterator[querying.Query]:
  """Yields the baseline's query for each frame that `observe` returned."""
  (part,), description = plan.suites, plan.description
  baseline = building.parse("baseline", description.stack)
  for row, noise_seed in enumerate(seen["moment"]):
    task, _, replan = noise_seed[-3:].tolist()
    frame = observations.Frame.from_stacked(
      str(seen["instruction"][row]),
      description.cameras,
      seen["images"][row],
      seen["state"][row],
    ).replace(step=replan * description.replan_steps)
    scene = base.Scene()
    if "masks" in seen:
      scene = base.Scene(
        instances=tuple(json.loads(seen["instances"][row])),
        targets=env.targets(part.suite, task),
        masks=seen["masks"][row],
        objects=env.probed(part.suite).scenery(task),
      )
    yield querying.Query(frame, baseline, noise_seed, scene=scene)


def episodes_of(noise_seeds: np.ndarray) -> np.ndarray:
  """Numbers each frame's episode, which all but its seed's last part names."""
  return np.unique(noise_seeds[:, :-1], axis=0, return_inverse=True)[1].ravel()
