"""Copies the episodes of a knockout that provably acts as another one does.

π0.5's action expert reads the prefix's keys and values, which each layer
computes before it attends. So the prefix's attention in its last layer reaches
no action, and knockouts that differ only there give the same episodes.
"""

import dataclasses
import logging

import numpy as np

from vlatrace_jax import policy as policy_lib
from vlatrace_jax.interventions import conditions as conditions_lib
from vlatrace_jax.plugins import policies as user_policies
from vlatrace_jax.runs import plan as plan_lib
from vlatrace_jax.runtime import rollout
from vlatrace_jax.storage import artifacts
from vlatrace_jax.storage import store
from vlatrace_jax.storage import trajectories
from vlatrace_jax.system import files

_log = logging.getLogger(__name__)


def originals(
  conditions: dict[str, conditions_lib.Condition], policy: policy_lib.Policy
) -> dict[str, str]:
  """Maps a knockout's digest to that of the first one with the same actions."""
  description = policy.description
  # A user's wrapper may keep our description, and yet read more.
  if description.reads_last_prefix_layer or not user_policies.is_built_in(
    policy
  ):
    return {}
  unread_queries = list(description.stack.roles_in("prefix"))
  first_with_effect: dict[bytes, str] = {}
  found = {}
  for digest, condition in conditions.items():
    if condition.is_only_knockout:
      blocked = np.array(condition.knockout.blocked)
      blocked[-1, :, unread_queries] = False
      first = first_with_effect.setdefault(blocked.tobytes(), digest)
      if first != digest:
        found[digest] = first
  return found


class Copier:
  """One command's episodes that are copied, once their originals have ended."""

  def __init__(self, plan: plan_lib.Plan, record: store.Record):
    self._record = record
    self._labels = {
      digest: condition.label for digest, condition in plan.distinct.items()
    }
    self._originals = {
      name: originals(plan.distinct, policy)
      for name, policy in plan.policies.items()
    }
    self._under_way: set[store.Key] = set()
    self._waiting: dict[store.Key, store.Key] = {}
    self._announced: set[str] = set()

  def takes(self, key: store.Key, episode: rollout.Episode) -> bool:
    """Returns whether an episode will be copied. If not, it must be run."""
    digest = self._originals[key.suite].get(key.condition_digest)
    # A video or attention needs a rollout, and another shard's may never come.
    if digest and not (episode.viewer or episode.listener):
      original = key._replace(condition_digest=digest)
      if original in self._record.entries or original in self._under_way:
        self._waiting[key] = original
        self._announce(key.condition_digest, digest)
        return True
    self._under_way.add(key)
    return False

  def copy_ended(
    self, *, run: int, with_trajectories: bool
  ) -> list[store.Entry]:
    """Copies the files of those whose originals are stored.

    Args:
      run: This command's place among the manifest's `runs`.
      with_trajectories: Whether it keeps those.

    Returns:
      Their entries, which are yet to be stored.
    """
    folder, entries = self._record.folder, []
    places = [artifacts.stills_file]
    if with_trajectories:
      places.append(trajectories.file)
    for key, original in list(self._waiting.items()):
      if stored := self._record.entries.get(original):
        del self._waiting[key]
        for place in places:
          if place(folder, original).exists():
            with files.replacing(place(folder, key)) as scratch:
              scratch.write_bytes(place(folder, original).read_bytes())
        entries.append(
          dataclasses.replace(stored, knockout=key.condition_digest, run=run)
        )
    return entries

  def _announce(self, digest: str, original: str) -> None:
    if digest not in self._announced:
      self._announced.add(digest)
      _log.info(
        "%s differs from %s only in attention that no action depends on, so "
        "its episodes are copied.",
        self._labels[digest],
        self._labels[original],
      )
