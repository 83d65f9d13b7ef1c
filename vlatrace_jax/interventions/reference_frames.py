"""The frames that an ablation takes its mean or its replacements from."""

from collections.abc import Sequence
import functools
import os
import pathlib
from typing import Any
import zipfile

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import observations
from vlatrace_jax import policy as policy_lib
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import site_edits
from vlatrace_jax.system import files

_FILE_OF_A_SCREEN = "observations.npz"
_FIX = (
  "Give a list such as `vt.frames(...)`, or in a label frames=FOLDER, where "
  "`vlatrace screen` has recorded some."
)


def check(given: Any) -> str | tuple[observations.Frame, ...] | None:
  """Returns an argument as a path or as frames, or refuses it."""
  if given is None:
    return None
  if isinstance(given, str | os.PathLike):
    return os.fspath(given)
  frames = tuple(given) if np.iterable(given) else ()
  if not frames or not all(isinstance(f, observations.Frame) for f in frames):
    raise errors.UserError(f"frames is no list of frames. {_FIX}")
  return frames


def resolve(
  source: str | Sequence[observations.Frame] | None, resources: base.Resources
) -> base.FrameSet:
  """Returns the frames that were named, or else those that are being run."""
  description = resources.description
  if isinstance(source, str):
    path = files.user_path("frames", source)
    path = path / _FILE_OF_A_SCREEN if path.is_dir() else path
    if not path.is_file():
      raise errors.UserError(f"frames={source} has no observations. {_FIX}")
    source = _read(path, path.stat().st_mtime_ns, description.cameras)
  if not (frames := source or resources.frames):
    raise errors.UserError(
      f"A mean or a resampling needs frames to take values from. {_FIX}"
    )
  return _with_digest(frames, description)


# Cached, so that the conditions of a sweep over layers share one copy.
@functools.lru_cache(maxsize=2)
def _read(
  path: pathlib.Path, changed_at: int, cameras: tuple[str, ...]
) -> list[observations.Frame]:
  try:
    with np.load(path, allow_pickle=False) as stored:
      texts, images = stored["instruction"], stored["images"]
      states = stored["state"]
  except (ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
    raise errors.UserError(f"{path} cannot be read ({error}). {_FIX}") from None
  if images.ndim != 5 or images.shape[1] != len(cameras):
    raise errors.UserError(
      f"{path} holds images of shape {images.shape}, and this policy reads "
      f"{' and '.join(cameras)}. Record them with this policy."
    )
  return [
    observations.Frame.from_stacked(str(text), cameras, stacked, state)
    for text, stacked, state in zip(texts, images, states, strict=True)
  ]


def _with_digest(
  frames: Sequence[observations.Frame], description: policy_lib.Description
) -> base.FrameSet:
  digests = [
    site_edits.digest_of(
      repr(frame.instruction),
      *policy_lib.images_of(frame, description),
      np.asarray([] if frame.state is None else frame.state, float),
    )
    for frame in frames
  ]
  return base.FrameSet(tuple(frames), site_edits.digest_of(digests))
