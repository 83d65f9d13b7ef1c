"""A sweep over the wire: which condition each episode gets, and its record."""

from collections.abc import Callable, Mapping, Sequence
import copy
import threading
from typing import Any, NamedTuple

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax.interventions import conditions as conditions_lib
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import recording
from vlatrace_jax.runtime import rollout
from vlatrace_jax.serving import adapter as adapter_lib
from vlatrace_jax.storage import artifacts
from vlatrace_jax.storage import store
from vlatrace_jax.system import files


class Claim(NamedTuple):
  """An episode that one client is playing.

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
  observers: Sequence[Callable[[int, acting.Query], None]]


class Ledger:
  """The episodes that a folder lacks. Any thread may call it.

  Attributes:
    adapter: The benchmark.
    seed: Decides the policy's noise.
    attention: What is recorded, as `recording.Attention.resolve` has it.
    conditions: The first of each effect, by its digest.
    total: How many episodes are asked for.
    changed: Set whenever one has been stored.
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
    self.conditions: dict[str, conditions_lib.Condition] = {}
    for condition in conditions:
      self.conditions.setdefault(self._digests[condition.label], condition)
    keys = [
      store.Key(digest, adapter.name, task, trial)
      for digest in self.conditions
      for task in self._tasks
      for trial in range(self._run["trials"])
    ]
    self._viewed = artifacts.first_ones(keys, attention.get("views", 0))
    recorded = artifacts.Recordings(writer.folder, attention, self._viewed)
    self._waiting = {
      key
      for key in keys
      if key not in writer.entries
      or (attention and recorded.lacks(writer.entries[key]))
    }
    self._playing: set[store.Key] = set()
    self._starts = {
      (it.task, it.trial): it.start
      for it in writer.entries.values()
      if it.suite == adapter.name
    }
    self._stills = artifacts.Stills(
      writer.folder, [key for key in keys if key[2:] == keys[0][2:]]
    )
    self._lock, self.changed = threading.RLock(), threading.Event()
    self.total = len(keys)

  def missing(self) -> set[store.Key]:
    """Returns the episodes that have not ended."""
    with self._lock:
      return self._waiting | self._playing

  def snapshot(self) -> store.Record:
    """Returns the folder as it is now."""
    writer = self._writer
    with self._lock:
      manifest = copy.deepcopy(writer.manifest)
      return store.Record(writer.folder, manifest, dict(writer.entries))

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
    with self._lock:
      place = (start.task, self._trial_of(start))
      keys = [store.Key(it, self.adapter.name, *place) for it in digests]
      key = next((it for it in keys if it in self._waiting), None)
      if key is None:
        raise errors.UserError(
          f"Task {place[0]}, trial {place[1]} has been played under "
          f"{label or 'every condition'} already, so this is not counted."
        )
      self._starts[place] = start.fingerprint
      self._waiting.remove(key)
      self._playing.add(key)
      condition = self.conditions[key.condition_digest]
      watched = rollout.Episode(condition, *place)
      stage: Any = None  # Stills need none.
      return Claim(
        *(key, start, condition, self.needs_masks(condition)),
        any(self.needs_masks(self.conditions[it]) for it in digests),
        key in self._viewed,
        self._stills.attach(key, watched, stage).observers,
      )

  def release(self, claim: Claim) -> None:
    """Leaves an episode to be played later."""
    with self._lock:
      self._playing.remove(claim.key)
      self._waiting.add(claim.key)
      place = claim.key[2:]
      taken = [*self._playing, *self._writer.entries]
      if not any(key[1:] == claim.key[1:] for key in taken):
        del self._starts[place]

  def note(self, claim: Claim, caveat: str) -> None:
    """Marks a task as not comparable with published results."""
    with self._lock:
      tasks = self._suite["caveats"].setdefault(caveat, [])
      if claim.key.task not in tasks:
        tasks[:] = sorted([*tasks, claim.key.task])
        self._writer.save_manifest()

  def name_targets(self, claim: Claim, targets: Sequence[str]) -> None:
    """Keeps what a client says that its task is about, for the report."""
    with self._lock:
      task = self._suite["tasks"][str(claim.key.task)]
      if new := [it for it in targets if it not in task["targets"]]:
        task["targets"] = sorted(task["targets"] + new)
        self._writer.save_manifest()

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
    """Stores an episode, unless it was only played again to be recorded."""
    key, writer = claim.key, self._writer
    if recorder:
      kept = {"sums": recorder.sums(steps)}
      kept |= {"view": recorder.view()} if claim.viewed else {}
      for kind, arrays in kept.items():
        file = artifacts.attention_file(
          writer.folder, self.attention, key, kind
        )
        files.write_arrays(file, arrays, compressed=kind == "view")
    position: Any = [None] * 3 if hand is None else hand.tolist()
    entry = store.Entry(
      knockout=key.condition_digest,
      suite=key.suite,
      task=key.task,
      trial=key.trial,
      outcome=outcome,
      steps=steps,
      **dict(zip(("hand_x", "hand_y", "hand_z"), position, strict=True)),
      device=self._run["device"],
      error=error,
      start=claim.start.fingerprint,
      run=len(writer.manifest.runs) - 1,
      reached=reached,
    )
    with self._lock:
      if claim.start.caveat:
        self.note(claim, claim.start.caveat)
      writer.add([entry])
      self._stills.finish(entry)
      self._playing.remove(key)
    self.changed.set()

  def _trial_of(self, start: adapter_lib.Start) -> int:
    task, trial, trials = start.task, start.trial, self._run["trials"]
    if trial is None:  # Starts are then numbered as they first arrive.
      known = [self._starts.get((task, it)) for it in range(trials)] + [None]
      own = start.fingerprint
      trial = known.index(own if own in known else None)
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
        "or another --output_dir."
      )
    return trial
