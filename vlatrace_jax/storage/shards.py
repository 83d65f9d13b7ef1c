"""Several processes that each run a share of a sweep, into one folder.

They take turns to write the same manifest and journal, so the folder is whole
at every moment, and any number of processes can resume it. They coordinate
only through file locks, which the system releases when a process is killed.
"""

from collections.abc import Iterator
import contextlib
import math
import pathlib
import re
from typing import NamedTuple
import zlib

import filelock
import jax

from vlatrace_jax import errors
from vlatrace_jax.storage import store
from vlatrace_jax.system import files

_LOCKS = ".shards"


class Shard(NamedTuple):
  """One of `total` shares of the episodes, numbered from 0."""

  number: int = 0
  total: int = 1

  @classmethod
  def parse(cls, text: str | None) -> "Shard":
    """Reads `I/N`. None stands for the whole."""
    if text is None:
      return cls()
    match = re.fullmatch(r"\s*([0-9]+)\s*/\s*([0-9]+)\s*", str(text))
    if not match or int(match[1]) >= int(match[2]):
      raise errors.UserError(
        f"{errors.option('shard')}={text} is not valid; use I/N with I from 0 "
        "to N - 1, such as 0/4 to 3/4."
      )
    return cls(int(match[1]), int(match[2]))

  def __str__(self) -> str:
    return f"{self.number}/{self.total}"

  def split(self, number: int, total: int) -> "Shard":
    """Returns one of `total` shares of this share."""
    return Shard(self.number + self.total * number, self.total * total)

  def of_this_process(self) -> "Shard":
    """Divides it among the processes that `jax.distributed` has joined."""
    return self.split(jax.process_index(), jax.process_count())

  def holds(self, key: store.Key) -> bool:
    """Returns whether an episode is in this shard.

    Each task's trials are dealt out in turn, so the answer does not depend on
    what else the sweep holds.

    Args:
      key: The episode.
    """
    first = zlib.crc32(
      f"{key.condition_digest} {key.suite} {key.task}".encode()
    )
    return (first + key.trial) % self.total == self.number

  def overlaps(self, other: "Shard") -> bool:
    """Returns whether an episode can be in both."""
    return (self.number - other.number) % math.gcd(self.total, other.total) == 0


class _SharedWriter(store.Writer):
  """One of the processes that add to a folder."""

  def __init__(self, folder: pathlib.Path, shard: Shard):
    super().__init__(folder, store.Manifest(), {})
    self._shard = shard
    self._write_lock = filelock.FileLock(folder / _LOCKS / "turn")
    # Held while this shard runs, so that the others can tell that it does.
    self._running_lock = self._running_lock_of(shard)

  @contextlib.contextmanager
  def lock(self) -> Iterator[None]:
    caught_up = self._write_lock.is_locked
    with self._write_lock:
      if not caught_up:
        self._catch_up()
      yield

  def join(self) -> None:
    for other in self._others():
      if other.overlaps(self._shard):
        raise errors.UserError(
          f"Another process is running shard {other} of {self.folder}, which "
          f"overlaps {self._shard}. Wait for it, or give each its own "
          f"{errors.option('shard')}."
        )
    self._running_lock.acquire()

  def leave(self) -> None:
    self._running_lock.release()

  @property
  def other_shards_active(self) -> bool:
    with self._write_lock:
      return any(self._others())

  def _others(self) -> Iterator[Shard]:
    for file in (self.folder / _LOCKS).glob("*-of-*"):
      shard = Shard(*map(int, file.name.split("-of-")))
      if shard == self._shard and self._running_lock.is_locked:
        continue
      try:
        with self._running_lock_of(shard):
          pass
      except filelock.Timeout:
        yield shard

  def _running_lock_of(self, shard: Shard) -> filelock.BaseFileLock:
    name = f"{shard.number}-of-{shard.total}"
    return filelock.FileLock(self.folder / _LOCKS / name, timeout=0)

  def _catch_up(self) -> None:
    """Reads what other shards have written since this one held the lock."""
    self.manifest = store.read_manifest(self.folder)
    self._read_new_lines()


@contextlib.contextmanager
def writing(folder: pathlib.Path, shard: Shard) -> Iterator[store.Writer]:
  """Opens a folder for one shard, and keeps out all but other shards."""
  if shard.total == 1:
    with store.writing(folder) as writer:
      yield writer
    return
  with files.locked("output_dir", folder, shared=True):
    store.read(folder)  # Refuses a foreign or damaged folder.
    (folder / _LOCKS).mkdir(exist_ok=True)
    writer = _SharedWriter(folder, shard)
    try:
      with writer.lock():
        pass  # Taking the lock reads what the folder holds.
      yield writer
    finally:
      writer.leave()
