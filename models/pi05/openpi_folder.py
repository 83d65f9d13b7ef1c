"""Finds the weights in whichever of openpi's folders a user names."""

from collections.abc import Callable
import dataclasses
import os
import pathlib
import posixpath

from vlatrace_jax import errors
from vlatrace_jax.models.checkpoints import gcs
from vlatrace_jax.models.checkpoints import orbax_store
from vlatrace_jax.models.checkpoints import tensors
from vlatrace_jax.models.pi05 import statistics
from vlatrace_jax.system import files


@dataclasses.dataclass(frozen=True)
class Folder:
  """A checkpoint that has been found, but perhaps not yet downloaded.

  Attributes:
    params: The path of its weights, on this machine or inside `bucket`.
    bucket: Where it is kept, unless on this machine.
  """

  params: str
  bucket: gcs.Bucket | None

  @property
  def step(self) -> str:
    """The folder that holds `params` and `assets`."""
    return posixpath.dirname(self.params)

  @property
  def address(self) -> str:
    """Its weights' place, as a user would type it."""
    return (
      f"gs://{self.bucket.name}/{self.params}" if self.bucket else self.params
    )

  def local_params(self) -> pathlib.Path:
    """Returns the weights' folder on this machine."""
    if self.bucket:
      return self.bucket.fetch_folder(self.params)
    return pathlib.Path(self.params)

  def local_assets(self) -> pathlib.Path:
    """Returns the statistics' folder on this machine, which may not exist."""
    assets = posixpath.join(self.step, "assets")
    if self.bucket:
      return self.bucket.fetch_folder(assets, statistics.FILE_NAME)
    return pathlib.Path(assets)


def find(checkpoint: files.PathLike) -> Folder:
  """Takes a `params` folder, a step, or a training run, for its last step."""
  bucket = None
  children: Callable[[str], list[str]] = _children
  if gcs.is_address(checkpoint):
    bucket, path = gcs.split(checkpoint)
    children = bucket.children
  else:
    path = str(files.user_path("checkpoint", checkpoint))
  names = children(path)
  steps = [name for name in names if name.isascii() and name.isdigit()]
  if steps and "params" not in names:
    path = posixpath.join(path, max(steps, key=int))
    names = children(path)
  if "params" in names:
    path = posixpath.join(path, "params")
    names = children(path)
  if orbax_store.METADATA in names:
    return Folder(path, bucket)
  if tensors.SINGLE in names:  # From openpi's PyTorch trainer.
    return Folder(posixpath.join(path, tensors.SINGLE), bucket)
  if path.endswith("/params") and names:
    problem = f"is truncated: {path}/{orbax_store.METADATA} is missing"
  elif any(name.endswith((".safetensors", ".bin", ".pt")) for name in names):
    problem = "holds PyTorch files, but no config.json that names their model"
  elif names:
    problem = f"holds no checkpoint ({path} has {', '.join(sorted(names)[:6])})"
  elif not bucket and os.path.isfile(path):
    problem = "is a file"
  else:
    problem = "does not exist or is empty"
  raise errors.UserError(
    f"{errors.option('checkpoint')}={checkpoint} {problem}. Name a Hugging "
    "Face or lerobot folder or hub id; a step of an openpi training run, its "
    "`params` folder or the run's folder of numbered steps; or pi05-tiny or "
    "openvla-tiny."
  )


def _children(path: str) -> list[str]:
  return os.listdir(path) if os.path.isdir(path) else []
