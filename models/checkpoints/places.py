"""A Hugging Face checkpoint's folder, on this machine or on the hub."""

import dataclasses
import os
import pathlib
import re

from vlatrace_jax import errors
from vlatrace_jax.system import files

_HUB_ID = re.compile(
  r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?P<folder>(?:/\w[\w.+-]*)*)(?:@(?P<at>\S+))?"
)
_SMALL = ("*.json", "*.model", "*processor*.safetensors")


@dataclasses.dataclass(frozen=True)
class Place:
  """Where a checkpoint is.

  Attributes:
    address: As a user would type it.
    folder: On this machine. A hub's weights are there only after `fetch`.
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


def find(checkpoint: files.PathLike, flag: str = "--checkpoint") -> Place:
  """Opens a folder, or fetches a hub repository's small files."""
  if is_hub_id(checkpoint):
    return Place(str(checkpoint), download(str(checkpoint), *_SMALL), True)
  folder = files.user_path(flag, checkpoint)
  return Place(str(folder), folder, False)


def download(hub_id: str, *patterns: str) -> pathlib.Path:
  """Fetches files of `OWNER/NAME[/FOLDER][@REVISION]` into the hub's cache."""
  import huggingface_hub

  parts = _HUB_ID.fullmatch(hub_id)
  if parts is None:
    raise errors.UserError(f"{hub_id!r} is not a Hugging Face model's id.")
  inside = parts["folder"].lstrip("/")
  wanted = [f"{inside}/{it}".lstrip("/") for it in patterns]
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
