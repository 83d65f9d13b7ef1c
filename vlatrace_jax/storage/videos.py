"""Encodes videos of episodes, with a frame for every step."""

import pathlib
import re
import subprocess

import numpy as np

from vlatrace_jax import errors

FOLDER = "videos"

_MIN_HEIGHT = 256


def stem(label: str, suite: str, task: int, trial: int) -> str:
  """Returns a video's name, without its outcome, valid on any file system."""
  label = re.sub(r"[^\w@+]", "-", label)
  return f"{suite}_task{task}_trial{trial}_{label}"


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


def exists(folder: pathlib.Path, name: str) -> bool:
  """Returns whether a run folder has this video, with any outcome."""
  return any((folder / FOLDER).glob(f"{name}.*.mp4"))
