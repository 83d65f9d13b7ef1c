"""What a run folder keeps of some episodes beside their outcome."""

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
import dataclasses
import hashlib
import heapq
import json
import pathlib
import re
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import querying
from vlatrace_jax.runtime import recording
from vlatrace_jax.runtime import rollout
from vlatrace_jax.runtime import subsample
from vlatrace_jax.storage import store
from vlatrace_jax.storage import videos
from vlatrace_jax.system import files
from vlatrace_jax.system import names

_MAX_STILLS = 6
_STEM = re.compile(r"(.+)_task(\d+)_trial(\d+)_(\w+)")  # See `stem`.


class RolloutContext(NamedTuple):
  """What an episode is about to be rolled out with."""

  actor: acting.Actor
  suite: env.Suite
  environment: env.Env


class ArtifactWriter(abc.ABC):
  """Attaches itself to episodes, and stores what it saw as they end."""

  def __init__(self, folder: pathlib.Path):
    self._folder = folder
    self._running: dict[store.Key, Any] = {}

  def lacks(self, stored: store.Entry) -> bool:
    """Returns whether a stored episode must be replayed for it."""
    return False

  @abc.abstractmethod
  def attach(
    self, key: store.Key, episode: rollout.Episode, context: RolloutContext
  ) -> rollout.Episode:
    """Returns the episode, with its callbacks if it wants this one."""

  def finish(self, entry: store.Entry) -> None:
    """Stores what it has of an episode, if anything."""
    if entry.key in self._running:
      self._write(entry, self._running[entry.key])
      del self._running[entry.key]

  def drop(self, key: store.Key) -> None:
    """Forgets what it has of an episode."""
    self._running.pop(key, None)

  def discard(self) -> None:
    """Cleans up after episodes that were cut short."""
    for key in list(self._running):
      self.drop(key)

  @abc.abstractmethod
  def _write(self, entry: store.Entry, collected: Any) -> None: ...


def first_episodes(keys: Iterable[store.Key], count: int) -> list[store.Key]:
  """Takes conditions side by side, and every task before a second trial."""
  return heapq.nsmallest(count, keys, key=lambda key: (key.trial, key.task))


class Videos(ArtifactWriter):
  """Writes videos of some episodes, given the label of each."""

  def __init__(self, record: store.Record, labels: Mapping[store.Key, str]):
    super().__init__(record.folder)
    self._names = videos.lacking(record, labels)

  def lacks(self, stored: store.Entry) -> bool:
    """See `ArtifactWriter`."""
    return stored.key in self._names and stored.steps > 0

  def attach(
    self, key: store.Key, episode: rollout.Episode, context: RolloutContext
  ) -> rollout.Episode:
    """See `ArtifactWriter`."""
    if key not in self._names:
      return episode
    rate = context.environment.steps_per_second
    self._running[key] = videos.Video(self._folder, self._names[key], rate)
    return dataclasses.replace(episode, viewer=self._running[key])

  def drop(self, key: store.Key) -> None:
    """Also stops the episode's encoder."""
    if key in self._running:
      self._running.pop(key).discard()

  def _write(self, entry: store.Entry, video: videos.Video) -> None:
    video.publish(entry.outcome)


class Stills(ArtifactWriter):
  """Writes a few of the images that the policy was given, as one JPEG.

  They are not worth a replay, so a stored episode never lacks them.
  """

  def __init__(self, folder: pathlib.Path, keys: Iterable[store.Key]):
    super().__init__(folder)
    self._keys = set(keys)

  def observers(
    self, key: store.Key
  ) -> tuple[Callable[[int, querying.Query], None], ...]:
    """Returns what must be called at each replan of an episode."""
    if key not in self._keys:
      return ()
    by_step: dict[int, np.ndarray] = {}
    self._running[key] = by_step

    def observe(step: int, query: querying.Query) -> None:
      still = np.concatenate(list(query.shown.images.values()))
      subsample.keep(by_step, step, still, _MAX_STILLS)

    return (observe,)

  def attach(
    self, key: store.Key, episode: rollout.Episode, context: RolloutContext
  ) -> rollout.Episode:
    """See `ArtifactWriter`."""
    observers = (*episode.observers, *self.observers(key))
    return dataclasses.replace(episode, observers=observers)

  def _write(self, entry: store.Entry, by_step: dict[int, np.ndarray]) -> None:
    if not by_step:
      return
    sheet = Image.fromarray(np.concatenate(list(by_step.values()), axis=1))
    steps = json.dumps(list(by_step))
    with files.replacing(stills_file(self._folder, entry.key)) as scratch:
      sheet.save(scratch, "JPEG", quality=92, subsampling=0, comment=steps)


def keys_with_stills(
  folder: pathlib.Path, suites: Iterable[str]
) -> set[store.Key]:
  """Returns the episodes of some suites whose images were kept."""
  by_file_name = {names.file_name(suite): suite for suite in suites}
  matches = (_STEM.fullmatch(file.stem) for file in folder.glob("stills/*.jpg"))
  return {
    store.Key(match[4], by_file_name[match[1]], int(match[2]), int(match[3]))
    for match in matches
    if match and match[1] in by_file_name
  }


def stills(folder: pathlib.Path, key: store.Key) -> dict[int, np.ndarray]:
  """Returns an episode's stills by step, with the cameras one below another."""
  try:
    with Image.open(stills_file(folder, key)) as sheet:
      steps, pixels = json.loads(sheet.info["comment"]), np.asarray(sheet)
  except (OSError, KeyError, ValueError):  # The page then says there are none.
    return {}
  return dict(zip(steps, np.split(pixels, len(steps), axis=1), strict=True))


class Recordings(ArtifactWriter):
  """Writes the localization sums of every episode, and views of a few.

  With empty settings it records nothing.

  Attributes:
    viewed: The episodes that get a view.
  """

  def __init__(
    self,
    folder: pathlib.Path,
    settings: Mapping[str, Any],
    viewed: Sequence[store.Key],
  ):
    super().__init__(folder)
    self._settings, self.viewed = settings, set(viewed)

  def lacks(self, stored: store.Entry) -> bool:
    """See `ArtifactWriter`."""
    if not self._settings or stored.outcome == "error":
      return False
    kinds = ["sums", "view"] if stored.key in self.viewed else ["sums"]
    return not all(self._file(stored.key, kind).exists() for kind in kinds)

  def attach(
    self, key: store.Key, episode: rollout.Episode, context: RolloutContext
  ) -> rollout.Episode:
    """See `ArtifactWriter`."""
    if not self._settings:
      return episode
    suite = env.probed(context.suite)
    spec = episode.edited_task(suite) or suite.brief(key.task)
    recorder = recording.Recorder(
      context.actor,
      layers=self._settings["layers"],
      instances=context.environment.instances,
      subgoals=suite.scenery(key.task).phases(spec.asked),
    )
    self.track(key, recorder)
    observers = episode.observers
    if key in self.viewed:
      observers += (recorder.observe,)
    return dataclasses.replace(
      episode, listener=recorder.listen, observers=observers
    )

  def track(self, key: store.Key, recorder: recording.Recorder) -> None:
    """Takes the recorder of an episode, to write it when that has ended."""
    self._running[key] = recorder

  def _write(self, entry: store.Entry, recorder: recording.Recorder) -> None:
    if entry.outcome == "error":
      return
    files.write_arrays(
      self._file(entry.key, "sums"), recorder.sums(entry.steps)
    )
    if entry.key in self.viewed:
      file = self._file(entry.key, "view")
      files.write_arrays(file, recorder.view(), compressed=True)

  def _file(self, key: store.Key, kind: str) -> pathlib.Path:
    return attention_file(self._folder, self._settings, key, kind)


def attention_file(
  folder: pathlib.Path, settings: Mapping[str, Any], key: store.Key, kind: str
) -> pathlib.Path:
  """Returns where an episode's `sums` or `view` is kept."""
  averaged = [settings[name] for name in ("layers", "heads", "denoising_steps")]
  digest = hashlib.sha256(json.dumps(averaged).encode()).hexdigest()[:8]
  return folder / "attention" / digest / f"{stem(key)}.{kind}.npz"


def read_arrays(file: pathlib.Path) -> dict[str, np.ndarray]:
  """Reads an `.npz` file that a rerun can make again."""
  try:
    return files.read_arrays(file)
  except ValueError as error:
    raise errors.UserError(
      f"{file} is damaged ({error}). Delete it; the next run records it again."
    ) from None


def stills_file(folder: pathlib.Path, key: store.Key) -> pathlib.Path:
  """Returns where an episode's stills are kept."""
  return folder / "stills" / f"{stem(key)}.jpg"


def stem(key: store.Key) -> str:
  """Returns what the names of an episode's files begin with."""
  suite = names.file_name(key.suite)
  return f"{suite}_task{key.task}_trial{key.trial}_{key.condition_digest}"
