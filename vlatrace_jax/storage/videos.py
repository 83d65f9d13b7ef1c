"""Encodes videos of episodes, with a frame for every step."""

import collections
from collections.abc import Mapping
import pathlib
import re
import subprocess

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax.storage import store
from vlatrace_jax.system import names

FOLDER = "videos"

_MIN_HEIGHT = 256


def stem(label: str, suite: str, task: int, trial: int) -> str:
  """Returns a video's name, without its outcome, valid on any file system."""
  episode = f"{suite}_task{task}_trial{trial}"
  return names.file_name(f"{episode}_{label}", ignoring_case=True)


class Video:
  """A video that is published only when its episode has ended."""

  def __init__(self, folder: pathlib.Path, name: str, frames_per_second: int):
    self._folder, self._name = folder / FOLDER, name
    self._scratch = self._folder / f".{name}.partial"
    self._rate = frames_per_second
    self._encoder: subprocess.Popen[bytes] | None = None

  def __call__(self, images: np.ndarray) -> None:
    """Adds a frame of the cameras side by side."""
    zoom = max(1, _MIN_HEIGHT // images.shape[1])
    frame = np.concatenate(images, axis=1).repeat(zoom, 0).repeat(zoom, 1)
    self._encoder = self._encoder or self._start(*frame.shape[:2])
    assert self._encoder.stdin is not None
    try:
      self._encoder.stdin.write(frame.tobytes())
    except BrokenPipeError:
      self._stop()

  def publish(self, outcome: str) -> None:
    """Finishes the file."""
    if self._encoder is not None:  # An unplayable episode has no frames.
      self._stop()
      self._scratch.replace(self._folder / f"{self._name}.{outcome}.mp4")

  def discard(self) -> None:
    """Cleans up after an episode that was cut short."""
    if self._encoder is not None:
      self._encoder.kill()
      self._encoder.communicate()
      self._encoder = None
    self._scratch.unlink(missing_ok=True)

  def _start(self, height: int, width: int) -> subprocess.Popen[bytes]:
    self._folder.mkdir(exist_ok=True)
    # A killed run's encoder may still be writing to the old one.
    self._scratch.unlink(missing_ok=True)
    source = (
      f"-f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {self._rate} -i -"
    )
    target = "-threads 1 -c:v libx264 -crf 20 -pix_fmt yuv420p -f mp4"
    return subprocess.Popen(
      [
        encoder(),
        "-v",
        "error",
        "-y",
        *f"{source} {target}".split(),
        self._scratch,
      ],
      stdin=subprocess.PIPE,
      stderr=subprocess.PIPE,
    )

  def _stop(self) -> None:
    process, self._encoder = self._encoder, None
    if process is not None:
      _, stderr = process.communicate()
      if process.returncode:
        raise errors.UserError(
          f"ffmpeg could not write {self._scratch}: "
          f"{stderr.decode(errors='replace').strip()} Leave out "
          f"{errors.option('videos')}."
        )


def encoder() -> str:
  """Returns the path of ffmpeg."""
  import imageio_ffmpeg  # Slow to import, and most runs make no video.

  try:
    return imageio_ffmpeg.get_ffmpeg_exe()
  except RuntimeError:
    raise errors.UserError(
      f"{errors.option('videos')} needs ffmpeg; install it."
    ) from None


def lacking(
  record: store.Record, labels: Mapping[store.Key, str]
) -> dict[store.Key, str]:
  """Returns the `stem` of each wanted video that a run folder lacks.

  Args:
    record: The folder.
    labels: That of each episode that is to have a video.
  """
  stored = {
    file.stem.rpartition(".")[0]
    for outcome in store.OUTCOMES
    for file in (record.folder / FOLDER).glob(f"*.{outcome}.mp4")
  }
  all_labels = {*record.manifest.conditions, *labels.values()}
  sharing = collections.Counter(map(_shortened, all_labels))
  found = {}
  for key, label in labels.items():
    name = stem(label, key.suite, key.task, key.trial)
    earlier = f"{key.suite}_task{key.task}_trial{key.trial}_{_shortened(label)}"
    # A video under a name that two labels shared may be of either.
    has_earlier = earlier in stored and sharing[_shortened(label)] == 1
    if name not in stored and not has_earlier:
      found[key] = name
  return found


def _shortened(label: str) -> str:
  """Returns a label as release 0.1 wrote it in a video's name."""
  return re.sub(r"[^\w@+]", "-", label)
