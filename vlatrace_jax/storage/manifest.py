"""Adds a command to a run folder's manifest, or refuses the folder.

Sweeps in our own environments and served sweeps both come through here.
"""

from collections.abc import Mapping, Sequence
import dataclasses
import datetime
from typing import Any

import jax

from vlatrace_jax import devices
from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax import policy
from vlatrace_jax.storage import store
from vlatrace_jax.system import host

USUAL_RENDERER = "gl"

# What a manifest says of a suite, beside the settings of its episodes.
_NOTES = ("task_count", "task_names", "tasks", "published_rate", "caveats")
# Where each suite has a checkpoint, these come with it.
_PER_CHECKPOINT_SETTINGS = ("tokenizer", "norm_stats")


@dataclasses.dataclass(frozen=True)
class SuiteUpdate:
  """What a command asks of one suite.

  Attributes:
    settings: All that alters its episodes alone.
    tasks: All that it has.
    asked: What is stored of each task that is to be run.
    caveats: Why each of those cannot be compared with published results.
    published_rate: The checkpoint's, if it has one.
  """

  settings: Mapping[str, Any]
  tasks: Sequence[env.Task]
  asked: Mapping[int, Mapping[str, Any]]
  caveats: Mapping[int, Sequence[str]]
  published_rate: float | None


@dataclasses.dataclass(frozen=True)
class ManifestUpdate:
  """What a command asks of a folder.

  Attributes:
    settings: All that alters an episode in every suite.
    digests: The digest of each label's condition.
    suites: By name.
    trials: Starts for each task.
    attention: What is recorded, as `recording.Attention.resolve` returns it.
    origins: Where the model's files came from.
  """

  settings: Mapping[str, Any]
  digests: Mapping[str, str]
  suites: Mapping[str, SuiteUpdate]
  trials: int
  attention: Mapping[str, Any]
  origins: Mapping[str, str]

  def check_fits(self, record: store.Record) -> None:
    """Refuses settings that would alter an episode that a folder holds."""
    other_shards_active = record.other_shards_active
    if not record.entries and not other_shards_active:
      return
    manifest = record.manifest
    usual = {"renderer": USUAL_RENDERER}  # It is not stored.
    record.refuse_changes(usual | manifest.settings, {**usual, **self.settings})
    played = {key.condition_digest for key in record.entries}
    for label, digest in self.digests.items():
      earlier = manifest.conditions.get(label, digest)
      if earlier != digest and (earlier in played or other_shards_active):
        raise errors.UserError(
          f"{label} is not what it was in {record.folder}. Use the same "
          "checkpoints and list of edits, or choose another "
          f"{errors.option('output_dir')}."
        )
    begun = {key.suite for key in record.entries}
    for name, suite in self.suites.items():
      if name in begun or (other_shards_active and name in manifest.suites):
        stored = manifest.suites[name]
        settings = suite_settings(stored)
        # Otherwise `set_suite_checkpoint` checks it, when its weights are read.
        if "checkpoint" in suite.settings:
          settings["checkpoint"] = stored.get("checkpoint")
        record.refuse_changes(settings, suite.settings, f" of {name}")

  def apply(
    self, record: store.Record, checkpoint_digest: str, **about_run: Any
  ) -> None:
    """Adds the command to the manifest of a folder that it fits.

    Args:
      record: The folder.
      checkpoint_digest: That of the weights.
      **about_run: What else is known of the command, for the manifest's `runs`.
    """
    other_shards_active = record.other_shards_active
    if record.entries or other_shards_active:
      record.refuse_changes(
        {"checkpoint": record.manifest.checkpoint_digest},
        {"checkpoint": checkpoint_digest},
      )
    else:  # Earlier commands stored nothing, so they bind nothing.
      record.manifest = store.Manifest(checkpoint_digest=checkpoint_digest)
    manifest = record.manifest
    manifest.settings = dict(self.settings)
    for label, digest in self.digests.items():
      if manifest.conditions.get(label, digest) != digest:
        _withdraw(manifest, label)
    manifest.conditions |= self.digests
    manifest.attention = dict(self.attention) or manifest.attention
    for name, suite in self.suites.items():
      begun_tasks = {key.task for key in record.entries if key.suite == name}
      if other_shards_active:  # The others may be about to run any task.
        begun_tasks = set(range(len(suite.tasks)))
      stored = manifest.suites.get(name, {})
      manifest.suites[name] = _as_stored(suite, stored, begun_tasks)
    now = datetime.datetime.now(datetime.UTC)
    manifest.runs.append(
      {
        "started": now.isoformat(timespec="seconds"),
        "origins": dict(self.origins),
        "versions": host.versions(),
        "device": devices.kind(),
        "devices": jax.local_device_count(),
        # These two are known only once an environment is open.
        "batch_size": None,
        "renderer": {},
        **about_run,
        "conditions": list(self.digests),
        "tasks": {
          name: list(suite.asked) for name, suite in self.suites.items()
        },
        "trials": self.trials,
      }
    )


def set_suite_checkpoint(record: store.Record, suite: str, digest: str) -> None:
  """Notes the digest of a suite's own checkpoint, or refuses another one."""
  stored = record.manifest.suites[suite]
  has_episodes = any(key.suite == suite for key in record.entries)
  if has_episodes or ("checkpoint" in stored and record.other_shards_active):
    record.refuse_changes(
      {"checkpoint": stored.get("checkpoint")},
      {"checkpoint": digest},
      scope=f" of {suite}",
    )
  stored["checkpoint"] = digest


def policy_settings(
  description: policy.Description, *, one_of_several: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
  """Returns the settings that all suites share, and those of its own suite."""
  shared = {"family": description.family, **description.settings}
  names = _PER_CHECKPOINT_SETTINGS if one_of_several else ()
  own = {name: shared.pop(name) for name in names if name in shared}
  return shared, own | dict(description.suite_settings)


def suite_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
  """Returns the settings in a manifest's suite, but for its checkpoint."""
  others = (*_NOTES, "checkpoint")
  return {name: value for name, value in stored.items() if name not in others}


def step_caveats(limit: int, usual: int) -> list[str]:
  """Returns what a step limit does to comparisons with published results."""
  changed = f"episodes end after {limit} steps instead of {usual}"
  return [changed] if limit != usual else []


def _withdraw(manifest: store.Manifest, label: str) -> None:
  """Forgets what a label stood for, when none of its episodes is stored."""
  digest = manifest.conditions.pop(label)
  for run in manifest.runs:
    run["conditions"] = [other for other in run["conditions"] if other != label]
  if digest not in manifest.conditions.values():
    manifest.edits.pop(digest, None)


def _as_stored(
  suite: SuiteUpdate, stored: Mapping[str, Any], begun_tasks: set[int]
) -> dict[str, Any]:
  caveats = {
    text: begun_tasks.intersection(tasks)
    for text, tasks in stored.get("caveats", {}).items()
  }
  for task, texts in suite.caveats.items():
    for text in texts:
      caveats.setdefault(text, set()).add(task)
  asked = {str(task): dict(about) for task, about in suite.asked.items()}
  kept = {"checkpoint": stored["checkpoint"]} if "checkpoint" in stored else {}
  return {
    **kept,
    **suite.settings,
    "task_count": len(suite.tasks),
    "task_names": [task.name for task in suite.tasks],
    "tasks": stored.get("tasks", {}) | asked,
    "published_rate": suite.published_rate,
    "caveats": {
      text: sorted(tasks) for text, tasks in caveats.items() if tasks
    },
  }
