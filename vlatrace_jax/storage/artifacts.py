"""What a run folder keeps of some episodes beside their outcome."""

from collections.abc import Iterable, Mapping, Sequence
import dataclasses
import hashlib
import json
import pathlib
from typing import Any, NamedTuple, Protocol
import zipfile

import numpy as np
from PIL import Image

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import recording
from vlatrace_jax.runtime import rollout
from vlatrace_jax.runtime import subsample
from vlatrace_jax.storage import store
from vlatrace_jax.storage import videos
from vlatrace_jax.system import files

_MOST_STILLS = 6


class Stage(NamedTuple):
  """Where an episode is about to be played."""

  actor: acting.Actor
  suite: env.Suite
  world: env.Env


class ArtifactWriter(Protocol):
  """Attaches itself to episodes, and stores what it saw as they end."""

  def lacks(self, stored: store.Entry) -> bool:
    """Returns whether a stored episode must be played again for it."""

  def attach(
    self, key: store.Key, episode: rollout.Episode, stage: Stage
  ) -> rollout.Episode:
    """Returns the episode, watched if it is wanted."""

  def finish(self, entry: store.Entry) -> None:
    """Stores what it has of an episode."""

  def drop(self, key: store.Key) -> None:
    """Forgets what it has of an episode."""

  def discard(self) -> None:
    """Cleans up after episodes that were cut short."""


def first_ones(keys: Iterable[store.Key], count: int) -> list[store.Key]:
  """Takes conditions side by side, and every task before a second trial."""
  return sorted(keys, key=lambda key: (key.trial, key.task))[:count]


class Videos:
  """Keeps videos."""

  def __init__(self, folder: pathlib.Path, labels: Mapping[store.Key, str]):
    names = {key: videos.stem(it, *key[1:]) for key, it in labels.items()}
    self._names = {
      k: v for k, v in names.items() if not videos.exists(folder, v)
    }
    self._folder = folder
    self._running: dict[store.Key, videos.Video] = {}

  def lacks(self, stored: store.Entry) -> bool:
    """See `ArtifactWriter`."""
    return stored.key in self._names and stored.steps > 0

  def attach(
    self, key: store.Key, episode: rollout.Episode, stage: Stage
  ) -> rollout.Episode:
    """See `ArtifactWriter`."""
    if key not in self._names:
      return episode
    rate = stage.world.steps_per_second
    self._running[key] = videos.Video(self._folder, self._names[key], rate)
    return dataclasses.replace(episode, viewer=self._running[key])

  def finish(self, entry: store.Entry) -> None:
    """See `ArtifactWriter`."""
    if entry.key in self._running:
      self._running[entry.key].publish(entry.outcome)
      del self._running[entry.key]

  def drop(self, key: store.Key) -> None:
    """See `ArtifactWriter`."""
    if key in self._running:
      self._running.pop(key).discard()

  def discard(self) -> None:
    """See `ArtifactWriter`."""
    while self._running:
      self._running.popitem()[1].discard()


class Stills:
  """Keeps a few of the pictures that the policy was given, as one JPEG."""

  def __init__(self, folder: pathlib.Path, keys: Iterable[store.Key]):
    self._folder, self._keys = folder, set(keys)
    self._seen: dict[store.Key, dict[int, np.ndarray]] = {}

  def lacks(self, stored: store.Entry) -> bool:
    """Returns False: stills are not worth a replay."""
    return False

  def attach(
    self, key: store.Key, episode: rollout.Episode, stage: Stage
  ) -> rollout.Episode:
    """See `ArtifactWriter`."""
    if key not in self._keys:
      return episode
    seen = self._seen[key] = {}

    def observe(step: int, query: acting.Query) -> None:
      still = np.concatenate(list(query.shown.images.values()))
      subsample.keep(seen, step, still, _MOST_STILLS)

    return dataclasses.replace(episode, observers=(*episode.observers, observe))

  def finish(self, entry: store.Entry) -> None:
    """See `ArtifactWriter`."""
    if seen := self._seen.pop(entry.key, None):
      sheet = Image.fromarray(np.concatenate(list(seen.values()), axis=1))
      with files.replacing(_stills_file(self._folder, entry.key)) as scratch:
        steps = json.dumps(list(seen))
        sheet.save(scratch, "JPEG", quality=92, subsampling=0, comment=steps)

  def drop(self, key: store.Key) -> None:
    """See `ArtifactWriter`."""
    self._seen.pop(key, None)

  def discard(self) -> None:
    """See `ArtifactWriter`."""
    self._seen.clear()


def stills(folder: pathlib.Path, key: store.Key) -> dict[int, np.ndarray]:
  """Returns an episode's stills by step, with the cameras one below another."""
  try:
    with Image.open(_stills_file(folder, key)) as sheet:
      steps, pixels = json.loads(sheet.info["comment"]), np.asarray(sheet)
  except (OSError, KeyError, ValueError):  # The page then says there are none.
    return {}
  return dict(zip(steps, np.split(pixels, len(steps), axis=1), strict=True))


class Recordings:
  """Keeps the localization sums of every episode, and views of a few."""

  def __init__(
    self,
    folder: pathlib.Path,
    settings: Mapping[str, Any],
    viewed: Sequence[store.Key],
  ):
    self._folder, self._settings, self._viewed = folder, settings, set(viewed)
    self._running: dict[store.Key, recording.Recorder] = {}

  def lacks(self, stored: store.Entry) -> bool:
    """See `ArtifactWriter`."""
    kinds = ["sums", "view"] if stored.key in self._viewed else ["sums"]
    return stored.outcome != "error" and not all(
      attention_file(self._folder, self._settings, stored.key, kind).exists()
      for kind in kinds
    )

  def attach(
    self, key: store.Key, episode: rollout.Episode, stage: Stage
  ) -> rollout.Episode:
    """See `ArtifactWriter`."""
    suite = env.probed(stage.suite)
    asked = (episode.edited_task(suite) or suite.brief(key.task)).asked
    recorder = self._running[key] = recording.Recorder(
      *(stage.actor, self._settings["layers"], stage.world.instances),
      suite.scenery(key.task).phases(asked),
    )
    viewing = [recorder.observe] if key in self._viewed else []
    return dataclasses.replace(
      episode,
      listener=recorder.listen,
      observers=(*episode.observers, *viewing),
    )

  def finish(self, entry: store.Entry) -> None:
    """See `ArtifactWriter`."""
    recorder = self._running.pop(entry.key)
    if entry.outcome == "error":
      return
    kept: dict[str, Any] = {"sums": recorder.sums(entry.steps)}
    if entry.key in self._viewed:
      kept["view"] = recorder.view()
    for kind, arrays in kept.items():
      file = attention_file(self._folder, self._settings, entry.key, kind)
      files.write_arrays(file, arrays, compressed=kind == "view")

  def drop(self, key: store.Key) -> None:
    """See `ArtifactWriter`."""
    del self._running[key]

  def discard(self) -> None:
    """See `ArtifactWriter`."""
    self._running.clear()


def attention_file(
  folder: pathlib.Path, settings: Mapping[str, Any], key: store.Key, kind: str
) -> pathlib.Path:
  """Returns where an episode's `sums` or `view` is kept."""
  averaged = [settings[it] for it in ("layers", "heads", "denoising_steps")]
  digest = hashlib.sha256(json.dumps(averaged).encode()).hexdigest()[:8]
  return folder / "attention" / digest / f"{_stem(key)}.{kind}.npz"


def read_arrays(file: pathlib.Path) -> dict[str, np.ndarray]:
  """Reads an `.npz` file that a rerun can make again."""
  try:
    with file.open("rb") as stream:
      return dict(np.load(stream, allow_pickle=False))
  except (ValueError, EOFError, zipfile.BadZipFile) as error:
    raise errors.UserError(
      f"{file} is damaged ({error}). Delete it; the next run records it again."
    ) from None


def _stills_file(folder: pathlib.Path, key: store.Key) -> pathlib.Path:
  return folder / "stills" / f"{_stem(key)}.jpg"


def _stem(key: store.Key) -> str:
  return f"{key.suite}_task{key.task}_trial{key.trial}_{key.condition_digest}"
