"""Keeps images of a start that ended differently, for each clear effect."""

from collections.abc import Iterator
import contextlib
import dataclasses
import logging

from vlatrace_jax import stats
from vlatrace_jax.runs import pairing
from vlatrace_jax.runs import plan as plan_lib
from vlatrace_jax.runtime import rollout
from vlatrace_jax.runtime.rollout import playback
from vlatrace_jax.storage import artifacts
from vlatrace_jax.storage import store
from vlatrace_jax.storage import trajectories

# A replay whose hand ends further away than this has not ended alike.
_HAND_METRES = 1e-3

_log = logging.getLogger(__name__)


def ended_as_stored(result: rollout.EpisodeResult, stored: store.Entry) -> bool:
  """Compares a replay's outcome, length and last position with the stored."""
  hand = (stored.hand_x, stored.hand_y, stored.hand_z)
  return (
    # An action that was no number was never executed, so it is not stored.
    stored.outcome in (result.outcome, "error")
    and result.steps == stored.steps
    and bool(abs(result.hand - hand).max() <= _HAND_METRES)
  )


def keep(plan: plan_lib.Plan, record: store.Record, slots: int | None) -> None:
  """Plays back the examples that lack images, and stores those."""
  actions = {}
  for key in _lacking_images(plan, record):
    with contextlib.suppress(ValueError):  # The report names a damaged file.
      if trajectory := trajectories.read(record.folder, key):
        actions[key] = trajectory.actions
  stills = artifacts.Stills(record.folder, actions)
  for part in plan.suites:
    description = plan.policies[part.name].description
    setup = playback.Setup(
      cameras=tuple(description.cameras),
      replan_steps=description.replan_steps,
      seed=plan.settings["seed"],
      max_steps=part.max_steps,
    )
    for tasks in part.suite.group_by_scene(part.tasks):
      recorded = [
        (
          dataclasses.replace(
            plan.episode(key), observers=stills.observers(key)
          ),
          actions[key],
        )
        for key in actions
        if key.suite == part.name and key.task in tasks
      ]
      if not recorded:
        continue
      environment = plan.open_environment(part, tasks, slots)
      with contextlib.closing(environment):
        for result in playback.run(part.suite, environment, recorded, setup):
          episode = result.episode
          key = store.Key(
            episode.condition.digest, part.name, episode.task, episode.trial
          )
          if ended_as_stored(result, record.entries[key]):
            stills.finish(record.entries[key])
          else:
            _log.warning(
              "Played back, %s task %d trial %d under %s ended otherwise than "
              "it did, so the report has no images of it.",
              *key[1:],
              episode.condition.label,
            )


def _lacking_images(
  plan: plan_lib.Plan, record: store.Record
) -> Iterator[store.Key]:
  """Yields those of the plan's episodes that the examples still need."""
  cells = pairing.Outcomes(record).cells
  with_images = artifacts.keys_with_stills(
    record.folder, record.manifest.suites
  )
  parts = {part.name: part for part in plan.suites}

  def is_planned(entry: store.Entry) -> bool:
    part = parts.get(entry.suite)
    return (
      part is not None
      and entry.key.condition_digest in plan.distinct
      and entry.task in part.tasks
      and entry.trial < part.trials
    )

  for (_, suite), entries in cells.items():
    baselines = {
      (entry.task, entry.trial): entry
      for entry in cells.get(("baseline", suite), ())
    }
    lost, gained = [], []
    for entry in filter(is_planned, entries):
      if baseline := baselines.get((entry.task, entry.trial)):
        if (baseline.outcome, entry.outcome) == ("success", "failure"):
          lost.append((baseline, entry))
        elif (baseline.outcome, entry.outcome) == ("failure", "success"):
          gained.append((baseline, entry))
    # Uncorrected, so that every comparison that a report decides is included.
    if stats.paired(len(lost), len(gained), len(entries)).p >= stats.ALPHA:
      continue
    lacking_by_start = [
      [one for one in pair if one.key not in with_images]
      for pair in max(lost, gained, key=len)
    ]
    fewest_lacking = min(lacking_by_start, key=len)
    for entry in filter(is_planned, fewest_lacking):
      yield entry.key
