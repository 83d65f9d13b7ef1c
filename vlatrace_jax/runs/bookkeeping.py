"""Which episodes a folder lacks, and storing them as they end.

Sweeps in our own environments and served sweeps both do this through
`Bookkeeper`, so their folders cannot drift apart.
"""

from collections.abc import Mapping, Sequence
import copy
import logging
import threading
import time
from typing import Any

from vlatrace_jax.interventions import conditions as conditions_lib
from vlatrace_jax.runs import tables
from vlatrace_jax.storage import artifacts
from vlatrace_jax.storage import image_changes
from vlatrace_jax.storage import shards
from vlatrace_jax.storage import store

# Tables and the report are rewritten whole, so each waits this many times as
# long as it last took. The journal has every episode at once.
_WAIT_FACTOR = 20
_SECONDS_AFTER_A_FAILURE = 60
_ALL_EPISODES = shards.Shard()

_log = logging.getLogger(__name__)


class Throttle:
  """Keeps a repeated job to a small share of the time."""

  def __init__(self, shard: shards.Shard, first_after: float = 0.0):
    self._factor = _WAIT_FACTOR * shard.total  # Shards take turns at the job.
    self._due = time.monotonic() + first_after

  @property
  def is_due(self) -> bool:
    """Whether the job may run now."""
    return time.monotonic() >= self._due

  def ran_since(self, started: float, min_wait: float = 0.0) -> None:
    """Notes that the job has just ended, given when it began."""
    now = time.monotonic()
    self._due = now + max(min_wait, self._factor * (now - started))


class Bookkeeper:
  """One command's episodes in one folder. Any thread may call it.

  Attributes:
    writer: The folder.
    lock: Hold it to use `writer` from several threads.
    total: How many of the command's episodes are in its shard.
    missing: Those of them that the folder lacked at the start.
    replays: Those that it held, but whose video or attention it lacked.
    videos: Writes the videos.
    stills: Writes a few images of each condition.
    recordings: Writes the attention.
  """

  def __init__(
    self,
    writer: store.Writer,
    keys: Sequence[store.Key],
    conditions: Mapping[str, conditions_lib.Condition],
    *,
    attention: Mapping[str, Any],
    videos: int = 0,
    shard: shards.Shard = _ALL_EPISODES,
  ):
    """Finds what is left to do.

    Args:
      writer: The folder.
      keys: All that the command asks for, in every shard.
      conditions: Theirs, by digest.
      attention: What is recorded, as `recording.Attention.resolve` returns it.
      videos: How many episodes get a video.
      shard: The share that this process runs.
    """
    self.writer, self.lock = writer, threading.RLock()
    self._labels = {
      digest: condition.label for digest, condition in conditions.items()
    }
    self.videos = artifacts.Videos(
      writer,
      {
        key: self._labels[key.condition_digest]
        for key in artifacts.first_episodes(keys, videos)
      },
    )
    self.stills = artifacts.Stills(writer.folder, self._with_stills(keys))
    self.recordings = artifacts.Recordings(
      writer.folder,
      attention,
      viewed=artifacts.first_episodes(keys, attention.get("views", 0)),
    )
    self._image_changes = image_changes.Writer(writer.folder)
    own_keys = keys if shard.total == 1 else list(filter(shard.holds, keys))
    self.total = len(own_keys)
    self.missing = [key for key in own_keys if key not in writer.entries]
    self.replays = [
      key for key in own_keys if key in writer.entries and self.lacks(key)
    ]
    self._tables = Throttle(shard)
    self._has_unpublished = False

  @property
  def artifact_writers(self) -> list[artifacts.ArtifactWriter]:
    """All that keep something of an episode beside its outcome."""
    return [self.videos, self.stills, self.recordings, self._image_changes]

  def lacks(self, key: store.Key) -> bool:
    """Returns whether an episode is missing, or its video or attention is."""
    stored = self.writer.entries.get(key)
    return stored is None or any(
      writer.lacks(stored) for writer in self.artifact_writers
    )

  def add(self, entries: Sequence[store.Entry]) -> None:
    """Stores episodes that have ended, or only the artifacts of a replay."""
    with self.lock:
      self.writer.add(entries)
      self._has_unpublished |= bool(entries)
    for entry in entries:
      ended_as_stored = self._check_replay(entry)
      for artifact_writer in self.artifact_writers:
        if ended_as_stored:
          artifact_writer.finish(entry)
        else:
          artifact_writer.drop(entry.key)

  def publish_if_due(self, min_wait: float = 0.0) -> tables.Results | None:
    """Rewrites the tables if there is news and they have waited long enough."""
    if not (self._has_unpublished and self._tables.is_due):
      return None
    with self.writer.lock():
      started = time.monotonic()
      try:
        results = self.publish()
      except OSError as error:  # The journal has the episodes, so go on.
        _log.warning("The tables will be written later: %s", error)
        results, self._has_unpublished = None, True
        min_wait = max(min_wait, _SECONDS_AFTER_A_FAILURE)
      self._tables.ran_since(started, min_wait)
    return results

  def publish(self) -> tables.Results:
    """Rewrites the tables now."""
    with self.writer.lock():
      # Tabulate a copy, so that other threads can go on storing episodes.
      with self.lock:
        self._has_unpublished = False
        record = store.Record(
          self.writer.folder,
          copy.deepcopy(self.writer.manifest),
          dict(self.writer.entries),
        )
      results = tables.results(record)
      tables.publish(results)
    return results

  def _with_stills(self, keys: Sequence[store.Key]) -> set[store.Key]:
    """Returns each cell's first episode, and the baseline's on its start."""
    firsts: dict[tuple[str, str], store.Key] = {}
    for key in keys:
      firsts.setdefault((key.condition_digest, key.suite), key)
    baselines = [
      digest for digest, label in self._labels.items() if label == "baseline"
    ]
    return set(firsts.values()) | {
      key._replace(condition_digest=digest)
      for key in firsts.values()
      for digest in baselines
    }

  def _check_replay(self, entry: store.Entry) -> bool:
    """Returns whether an episode ended as the stored one, and warns if not."""
    stored = self.writer.entries[entry.key]
    if (stored.outcome, stored.steps) == (entry.outcome, entry.steps):
      return True
    _log.warning(
      "The replay of %s task %d trial %d under %s ended otherwise than the "
      "stored episode (%s after %d steps), which stays as it is. The replay's "
      "video and attention are not kept. `vlatrace selftest` checks whether "
      "episodes repeat on this machine.",
      entry.suite,
      entry.task,
      entry.trial,
      self._labels[entry.key.condition_digest],
      stored.outcome,
      stored.steps,
    )
    return False
