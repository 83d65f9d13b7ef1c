"""Where a checkpoint is: on this machine, on Hugging Face or in a bucket."""

import dataclasses
import os
import pathlib

from vlatrace_jax.models.checkpoints import gcs
from vlatrace_jax.system import files
from vlatrace_jax.system import hub

_SMALL_FILES = ("*.json", "*.model", "*processor*.safetensors")


@dataclasses.dataclass(frozen=True)
class Place:
  """Where a checkpoint is.

  Attributes:
    address: As a user would type it.
    folder: On this machine. A hub's weights are there only after `fetch`, and
      a bucket's files only once a loader has copied them with `gcs`.
    on_hub: Whether `address` is a hub id.
  """

  address: str
  folder: pathlib.Path
  on_hub: bool

  def fetch(self, *patterns: str) -> pathlib.Path:
    """Returns the folder, once it holds the files that match."""
    if self.on_hub:
      return hub.download(self.address, *patterns)
    return self.folder


def find(checkpoint: files.PathLike, option: str = "checkpoint") -> Place:
  """Opens a folder, or fetches a hub repository's small files."""
  address = os.fspath(checkpoint)
  if gcs.is_address(address):
    bucket, path = gcs.split(address)
    return Place(address, bucket.local_path(path), on_hub=False)
  if hub.is_id(checkpoint) and not address.endswith(".npz"):
    return Place(address, hub.download(address, *_SMALL_FILES), on_hub=True)
  folder = files.user_path(option, checkpoint)
  return Place(str(folder), folder, on_hub=False)
