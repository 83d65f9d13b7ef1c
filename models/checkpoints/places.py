"""Where a checkpoint is: on this machine, on Hugging Face or in a bucket."""

import dataclasses
import os
import pathlib
import re

from vlatrace_jax import errors
from vlatrace_jax.models.checkpoints import gcs
from vlatrace_jax.system import files

_HUB_ID = re.compile(
  r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?P<folder>(?:/\w[\w.+-]*)*)(?:@(?P<at>\S+))?"
)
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
    return download(self.address, *patterns) if self.on_hub else self.folder


def is_hub_id(checkpoint: files.PathLike) -> bool:
  """Returns whether a name has a hub id's form, and cannot be a path."""
  return (
    isinstance(checkpoint, str)
    and _HUB_ID.fullmatch(checkpoint) is not None
    and not os.path.lexists(checkpoint.partition("/")[0])
  )


def find(checkpoint: files.PathLike, option: str = "checkpoint") -> Place:
  """Opens a folder, or fetches a hub repository's small files."""
  address = os.fspath(checkpoint)
  if gcs.is_address(address):
    bucket, path = gcs.split(address)
    return Place(address, bucket.local_path(path), on_hub=False)
  if is_hub_id(checkpoint) and not address.endswith(".npz"):
    return Place(address, download(address, *_SMALL_FILES), on_hub=True)
  folder = files.user_path(option, checkpoint)
  return Place(str(folder), folder, on_hub=False)


def download(hub_id: str, *patterns: str) -> pathlib.Path:
  """Fetches files of `OWNER/NAME[/FOLDER][@REVISION]` into the hub's cache."""
  import huggingface_hub

  parts = _HUB_ID.fullmatch(hub_id)
  if parts is None:
    raise errors.UserError(f"{hub_id!r} is not a Hugging Face model's id.")
  inside = parts["folder"].lstrip("/")
  wanted = [f"{inside}/{pattern}".lstrip("/") for pattern in patterns]
  repo, revision = parts["repo"], parts["at"]
  try:
    if len(wanted) == 1 and "*" not in wanted[0]:  # It needs no listing.
      file = huggingface_hub.hf_hub_download(repo, wanted[0], revision=revision)
      root = file[: -len(wanted[0])]
    else:
      root = huggingface_hub.snapshot_download(
        repo, revision=revision, allow_patterns=wanted
      )
  except Exception as error:  # Its HTTP library's errors have no common base.
    cause = " ".join(str(error).split())[:300]
    raise errors.UserError(
      f"{hub_id} is no folder here, and Hugging Face did not serve it "
      f"({type(error).__name__}: {cause}). Check the name; a gated or private "
      "model needs `hf auth login`."
    ) from None
  return pathlib.Path(str(root)) / inside
