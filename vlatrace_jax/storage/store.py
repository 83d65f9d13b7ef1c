"""A run folder's record: its manifest, and a journal of finished episodes.

The tables and the report are made from those two files. An episode is stored
under its condition's digest, so labels with the same effect share it.
"""

import collections
from collections.abc import Iterable, Iterator, Mapping
import contextlib
import dataclasses
import json
import os
import pathlib
from typing import Any, NamedTuple

from vlatrace_jax import errors
from vlatrace_jax import failures
from vlatrace_jax.storage import folder as folder_lib
from vlatrace_jax.system import files

FORMAT_VERSION = 3
MANIFEST = folder_lib.MANIFEST
JOURNAL = "episodes.jsonl"
EPISODES = "episodes.csv"
SUMMARY = "summary.csv"
REPORT = "report.html"
# The run folder of an earlier checkpoint, inside the one that it is shown in.
EARLIER = "earlier"
# The `checkpoint_digest` of a run whose suites each store their own.
ONE_FOR_EACH_SUITE = "one for each suite"
OUTCOMES = ("success", "failure", "error")

_ADDED_IN_VERSION_2 = ("edits", "attention", "labels")
# How every line of the journal begins. JSON escapes the quotes inside a text,
# so nothing within a line looks like it.
_LINE_START = b'{"knockout": "'


class Key(NamedTuple):
  """Names a stored episode."""

  condition_digest: str
  suite: str
  task: int
  trial: int


@dataclasses.dataclass(frozen=True)
class Entry:
  """A line of the journal. `docs/run-folder.md` explains the fields."""

  knockout: str
  suite: str
  task: int
  trial: int
  outcome: str
  steps: int
  hand_x: float
  hand_y: float
  hand_z: float
  device: str
  error: str
  start: str
  run: int
  reached: list[str] | None = None
  touched: dict[str, int] | None = None
  failure: str | None = None

  @property
  def failure_kind(self) -> str:
    """One of `failures.KINDS` if it failed, and else empty."""
    return (
      (self.failure or failures.UNKNOWN) if self.outcome == "failure" else ""
    )

  @property
  def key(self) -> Key:
    """The episode's key. The field `knockout` holds its condition's digest."""
    return Key(self.knockout, self.suite, self.task, self.trial)


@dataclasses.dataclass
class Manifest:
  """What was run, and how. `docs/run-folder.md` explains the fields."""

  format_version: int = FORMAT_VERSION
  checkpoint_digest: str = ""
  settings: dict[str, Any] = dataclasses.field(default_factory=dict)
  suites: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
  conditions: dict[str, str] = dataclasses.field(default_factory=dict)
  runs: list[dict[str, Any]] = dataclasses.field(default_factory=list)
  edits: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
  attention: dict[str, Any] = dataclasses.field(default_factory=dict)
  labels: dict[str, Any] = dataclasses.field(default_factory=dict)

  def tasks_asked(
    self, run: Mapping[str, Any], digest: str, suite: str
  ) -> list[int]:
    """Returns the tasks of a suite that one of `runs` asked of a condition."""
    skipped = run.get("skipped_tasks", {}).get(digest, {}).get(suite, ())
    tasks = [task for task in run["tasks"][suite] if task not in skipped]
    if edits := self.edits.get(digest):  # Older runs list no skipped tasks.
      tasks = [task for task in tasks if str(task) in edits.get(suite, ())]
    return tasks


@dataclasses.dataclass
class Record:
  """What a folder holds."""

  folder: pathlib.Path
  manifest: Manifest
  entries: dict[Key, Entry]

  @property
  def other_shards_active(self) -> bool:
    """Whether other shards are running, and so rely on the manifest."""
    return False

  def refuse_changes(
    self, stored: Mapping[str, Any], wanted: Mapping[str, Any], scope: str = ""
  ) -> None:
    """Raises if a setting differs from what the stored episodes ran with."""
    if changes := errors.changed_flags(stored, wanted):
      raise errors.UserError(
        f"{self.folder} holds episodes{scope} that were run otherwise: "
        f"{changes}. Restore that, or choose another "
        f"{errors.option('output_dir')}."
      )


class Writer(Record):
  """A process that may add to a folder. Get it from `writing`."""

  _journal_bytes = 0  # How much of the journal `entries` holds.

  def lock(self) -> contextlib.AbstractContextManager[None]:
    """Brings the record up to date, and keeps other shards from changing it."""
    return contextlib.nullcontext()

  def join(self) -> None:
    """Tells other shards that this one is running."""

  def leave(self) -> None:
    """Tells them that it no longer is."""

  def save_manifest(self) -> None:
    """Replaces the manifest atomically."""
    folder_lib.Folder(self.folder, dataclasses.asdict(self.manifest)).save()

  def add(self, entries: Iterable[Entry]) -> None:
    """Stores finished episodes durably, and skips those already stored.

    Args:
      entries: The episodes.

    Raises:
      OSError: If the disk fails. The journal stays whole, and the episodes can
        be added again.
    """
    if not (entries := list(entries)):
      return
    with self.lock():
      self._read_new_lines()  # A failed append may not have been undone.
      new = {
        entry.key: entry for entry in entries if entry.key not in self.entries
      }
      lines = [json.dumps(vars(entry)) + "\n" for entry in new.values()]
      content = "".join(lines).encode()
      files.append(self.folder / JOURNAL, content)
      self.entries |= new
      self._journal_bytes += len(content)

  def _read_new_lines(self) -> None:
    """Reads what the journal has gained, and drops any half line at its end."""
    journal, already_read = self.folder / JOURNAL, self._journal_bytes
    size = drop_partial_line(journal)
    if size != already_read:
      self.entries |= read_journal(journal, start=already_read)
      self._journal_bytes = size


def read(folder: pathlib.Path) -> Record:
  """Reads a folder, even while it is written. A new one reads as empty."""
  if _open(folder).is_new:
    return Record(folder, Manifest(), {})
  # A writer updates the manifest, then the journal, then the table. Reading
  # them in reverse means that each covers all that the one before it holds.
  published = _count_rows(folder / EPISODES)
  entries = read_journal(folder / JOURNAL)
  manifest = read_manifest(folder)
  _refuse_older_manifest(folder, manifest, entries.values())
  labels = collections.Counter(manifest.conditions.values())
  if published > sum(labels[key.condition_digest] for key in entries):
    raise errors.UserError(
      f"{folder / EPISODES} has episodes that {JOURNAL} lacks, and they would "
      f"be lost. Restore the latest {JOURNAL} and {MANIFEST}. If you have "
      f"none, delete {EPISODES}; the next run repeats those episodes."
    )
  return Record(folder, manifest, entries)


def read_settings(folder: pathlib.Path) -> dict[str, Any]:
  """Returns what a folder's episodes ran with, without reading them all."""
  files.check_folder("output_dir", folder)
  if not _open(folder).is_new and (folder / JOURNAL).exists():
    with (folder / JOURNAL).open("rb") as lines:
      if any(line.strip() and line.endswith(b"\n") for line in lines):
        return read_manifest(folder).settings
  read(folder)  # Refuses a folder whose journal has been lost.
  return {}


@contextlib.contextmanager
def writing(folder: pathlib.Path) -> Iterator[Writer]:
  """Opens a folder for this process alone."""
  with files.locked("output_dir", folder):
    record = read(folder)
    writer = Writer(folder, record.manifest, record.entries)
    writer._journal_bytes = drop_partial_line(folder / JOURNAL)
    yield writer


def drop_partial_line(journal: pathlib.Path) -> int:
  """Drops a last line that was cut short, and returns the bytes left."""
  if not journal.exists():
    return 0
  with journal.open("r+b") as stream:
    stream.seek(max(0, stream.seek(0, os.SEEK_END) - 1))
    if stream.read() in (b"", b"\n"):
      return stream.tell()
    stream.seek(0)
    return stream.truncate(stream.read().rfind(b"\n") + 1)


def read_manifest(folder: pathlib.Path) -> Manifest:
  """Reads a folder's manifest, and brings it up to the current version."""
  opened = _open(folder)
  if opened.is_new:
    return Manifest()
  stored = opened.manifest
  if stored["format_version"] == 1:
    stored |= {name: {} for name in _ADDED_IN_VERSION_2}
  stored["format_version"] = FORMAT_VERSION
  defaults = vars(Manifest())
  for name, default in defaults.items():
    if not isinstance(stored.get(name), type(default)):
      raise folder_lib.damaged(folder / MANIFEST, f"it lacks {name!r}")
  return Manifest(**{name: stored[name] for name in defaults})


def read_journal(file: pathlib.Path, start: int = 0) -> dict[Key, Entry]:
  """Reads the whole lines of a journal, from some byte on."""
  if not file.exists():
    return {}
  with file.open("rb") as stream:
    stream.seek(start)
    lines = stream.read().split(b"\n")[:-1]
  entries: dict[Key, Entry] = {}
  for number, line in enumerate(lines, start=1):
    if not line.strip():
      continue
    try:
      entry = _parse_line(line)
      if entries.setdefault(entry.key, entry) != entry:
        raise ValueError("an earlier line holds the same episode")
    except (ValueError, TypeError) as error:
      number += file.read_bytes()[:start].count(b"\n")
      raise errors.UserError(
        f"Line {number} of {file} is damaged ({error}). Delete that line and "
        f"{EPISODES}; the next run repeats the episode."
      ) from None
  return entries


def _parse_line(line: bytes) -> Entry:
  # On a full disk, earlier releases left half a line and appended the next
  # episode to it. That half counts as little as a last line that is cut off.
  if line.startswith(b"{"):
    line = line[max(0, line.rfind(_LINE_START)) :]
  entry = Entry(**json.loads(line))
  if entry.outcome not in OUTCOMES:
    raise ValueError(f"no outcome is called {entry.outcome!r}")
  if entry.failure not in (None, *failures.KINDS):
    raise ValueError(f"no kind of failure is called {entry.failure!r}")
  counts = (entry.task, entry.trial, entry.steps, entry.run)
  if not all(isinstance(count, int) and count >= 0 for count in counts):
    raise ValueError("task, trial, steps and run must be whole numbers")
  return entry


def _refuse_older_manifest(
  folder: pathlib.Path, manifest: Manifest, entries: Iterable[Entry]
) -> None:
  """Refuses episodes of which the manifest does not say how they were run."""
  digests = set(manifest.conditions.values())
  for line, entry in enumerate(entries, start=1):
    if not (
      entry.run < len(manifest.runs)
      and entry.knockout in digests
      and entry.suite in manifest.suites
    ):
      raise errors.UserError(
        f"{folder / MANIFEST} is older than {JOURNAL}, or is another folder's: "
        f"it lacks the command that ran line {line}. Restore the latest one. "
        f"If you have none, delete {EPISODES}, and {JOURNAL} from line {line} "
        "on; the next run repeats those episodes."
      )


def _open(folder: pathlib.Path) -> folder_lib.Folder:
  return folder_lib.open_folder(
    folder,
    folder_lib.RUN,
    FORMAT_VERSION,
    outputs=(JOURNAL, EPISODES, SUMMARY, REPORT),
  )


def _count_rows(table: pathlib.Path) -> int:
  lines = table.read_bytes().splitlines() if table.exists() else []
  return sum(bool(line.strip(b",; \t")) for line in lines[1:])
