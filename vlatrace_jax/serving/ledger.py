"""A served sweep: which condition each episode gets, and its record."""

from collections.abc import Callable, Mapping, Sequence
import logging
from typing import Any, NamedTuple

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax.interventions import conditions as conditions_lib
from vlatrace_jax.runs import bookkeeping
from vlatrace_jax.runs import plan
from vlatrace_jax.runtime import querying
from vlatrace_jax.runtime import recording
from vlatrace_jax.serving import adapter as adapter_lib
from vlatrace_jax.storage import store

_log = logging.getLogger(__name__)


class Claim(NamedTuple):
  """An episode that one client is running.

  Attributes:
    key: Its name in the folder.
    start: What the client has begun.
    condition: What is done to the policy.
    needs_masks: Whether the client must send instance masks.
    may_need_masks: Whether it must for a later condition, and is better told
      so now.
    viewed: Whether its attention is kept for overlays.
    observers: What keeps its stills.
  """

  key: store.Key
  start: adapter_lib.Start
  condition: conditions_lib.Condition
  needs_masks: bool
  may_need_masks: bool
  viewed: bool
  observers: Sequence[Callable[[int, querying.Query], None]]


class Ledger:
  """Hands a folder's missing episodes to clients. Any thread may call it.

  Attributes:
    adapter: The benchmark.
    seed: Decides the policy's noise.
    attention: What is recorded, as `recording.Attention.resolve` returns it.
    conditions: The first of each effect, by its digest.
    books: Stores the episodes, and publishes their tables.
  """

  def __init__(
    self,
    writer: store.Writer,
    adapter: adapter_lib.Adapter,
    conditions: Sequence[conditions_lib.Condition],
    attention: Mapping[str, Any],
  ):
    """Takes a folder whose manifest's last run is this sweep."""
    self._writer, self.adapter, self.attention = writer, adapter, attention
    manifest = writer.manifest
    self.seed, self._digests = manifest.settings["seed"], manifest.conditions
    self._run, self._suite = manifest.runs[-1], manifest.suites[adapter.name]
    self._tasks = self._run["tasks"][adapter.name]
    self.conditions = plan.first_of_each_digest(conditions)
    keys = [
      store.Key(digest, adapter.name, task, trial)
      for digest, condition in self.conditions.items()
      for task in self._tasks
      if condition.applies_to(adapter.name, task)
      for trial in range(self._run["trials"])
    ]
    self.books = bookkeeping.Bookkeeper(
      writer, keys, self.conditions, attention=attention
    )
    self._lock = self.books.lock
    self._waiting = {*self.books.missing, *self.books.replays}
    self._running: set[store.Key] = set()
    self._manifest_changed = False  # It is saved before the next episode.
    # The fingerprint of each task and trial that has been begun.
    self._starts = {
      (entry.task, entry.trial): entry.start
      for entry in writer.entries.values()
      if entry.suite == adapter.name
    }

  def missing(self) -> set[store.Key]:
    """Returns the episodes that have not ended."""
    with self._lock:
      return self._waiting | self._running

  def needs_masks(self, condition: conditions_lib.Condition) -> bool:
    """Returns whether a condition's episodes need instance masks."""
    return condition.needs_instance_masks or bool(self.attention)

  def claim(self, start: adapter_lib.Start, label: str | None) -> Claim:
    """Gives a start the condition that is named, or else its next."""
    digests = list(self.conditions)
    if label is not None:
      if label not in self._run["conditions"]:
        raise errors.unknown("condition", label[:80], self._run["conditions"])
      digests = [self._digests[label]]
    digests = [
      digest
      for digest in digests
      if self.conditions[digest].applies_to(self.adapter.name, start.task)
    ]
    if not digests:
      raise errors.UserError(
        f"Task {start.task} is not among those of "
        f"{label or 'any condition'}, so this is not counted."
      )
    with self._lock:
      task, trial = start.task, self._trial_of(start)
      keys = [
        store.Key(digest, self.adapter.name, task, trial) for digest in digests
      ]
      key = next((key for key in keys if key in self._waiting), None)
      if key is None:
        raise errors.UserError(
          f"Task {task}, trial {trial} has been played under "
          f"{label or 'every condition'} already, so this is not counted."
        )
      self._starts[task, trial] = start.fingerprint
      self._waiting.remove(key)
      self._running.add(key)
      condition = self.conditions[key.condition_digest]
      return Claim(
        key=key,
        start=start,
        condition=condition,
        needs_masks=self.needs_masks(condition),
        may_need_masks=any(
          self.needs_masks(self.conditions[digest]) for digest in digests
        ),
        viewed=key in self.books.recordings.viewed,
        observers=self.books.stills.observers(key),
      )

  def release(self, claim: Claim) -> None:
    """Leaves an episode to be run later."""
    _, suite, task, trial = claim.key
    with self._lock:
      self._running.remove(claim.key)
      self._waiting.add(claim.key)
      # Unless another condition has used this start, the next may differ.
      if not any(
        (key.suite, key.task, key.trial) == (suite, task, trial)
        for key in [*self._running, *self._writer.entries]
      ):
        del self._starts[task, trial]

  def note(self, claim: Claim, caveat: str) -> None:
    """Marks a task as not comparable with published results."""
    with self._lock:
      tasks = self._suite["caveats"].setdefault(caveat, [])
      if claim.key.task not in tasks:
        tasks[:] = sorted([*tasks, claim.key.task])
        self._manifest_changed = True

  def name_targets(self, claim: Claim, targets: Sequence[str]) -> None:
    """Keeps what a client says that its task is about, for the report."""
    with self._lock:
      task = self._suite["tasks"][str(claim.key.task)]
      if new := [name for name in targets if name not in task["targets"]]:
        task["targets"] = sorted(task["targets"] + new)
        self._manifest_changed = True

  def finish(
    self,
    claim: Claim,
    outcome: str,
    steps: int,
    hand: np.ndarray | None,
    error: str = "",
    *,
    reached: list[str] | None = None,
    recorder: recording.Recorder | None = None,
  ) -> None:
    """Stores an episode, or leaves it to be run again if the disk fails."""
    key = claim.key
    position: Any = [None] * 3 if hand is None else hand.tolist()
    x, y, z = position
    entry = store.Entry(
      knockout=key.condition_digest,
      suite=key.suite,
      task=key.task,
      trial=key.trial,
      outcome=outcome,
      steps=steps,
      hand_x=x,
      hand_y=y,
      hand_z=z,
      device=self._run["device"],
      error=error,
      start=claim.start.fingerprint,
      run=len(self._writer.manifest.runs) - 1,
      reached=reached,
    )
    if claim.start.caveat:
      self.note(claim, claim.start.caveat)
    if recorder:
      self.books.recordings.track(key, recorder)
    try:
      self._save_manifest()
      self.books.add([entry])
    except OSError as fault:
      _log.warning(
        "Task %d, trial %d under %s could not be stored whole: %s. Once the "
        "disk has room, run the client again for what is missing.",
        key.task,
        key.trial,
        claim.condition.label,
        fault,
      )
      for artifact_writer in self.books.artifact_writers:
        artifact_writer.drop(key)
      if self.books.lacks(key):
        self.release(claim)
        return
    with self._lock:
      self._running.remove(key)

  def _save_manifest(self) -> None:
    with self._lock:
      if self._manifest_changed:
        self._writer.save_manifest()
        self._manifest_changed = False

  def _trial_of(self, start: adapter_lib.Start) -> int:
    task, trial, trials = start.task, start.trial, self._run["trials"]
    if trial is None:  # Starts are then numbered as they first arrive.
      known = [self._starts.get((task, number)) for number in range(trials)]
      if start.fingerprint in known:
        trial = known.index(start.fingerprint)
      else:
        trial = [*known, None].index(None)
    if task not in self._tasks or trial >= trials:
      raise errors.UserError(
        f"Task {task}, trial {trial} is not in this sweep, which has {trials} "
        f"trials of the tasks {', '.join(map(str, self._tasks))}. Give the "
        "server the client's --tasks and --trials."
      )
    if self._starts.get((task, trial), start.fingerprint) != start.fingerprint:
      raise errors.UserError(
        f"Task {task}, trial {trial} does not start as it did before, so its "
        "conditions could not be compared. Use the same client and settings, "
        f"or another {errors.option('output_dir')}."
      )
    return trial
