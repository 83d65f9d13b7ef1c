"""Fetches files of a model or a dataset from Hugging Face."""

import os
import pathlib
import re
from typing import Any

from vlatrace_jax import errors
from vlatrace_jax.system import files

_ID = re.compile(
  r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?P<folder>(?:/\w[\w.+-]*)*)(?:@(?P<at>\S+))?"
)


def is_id(name: files.PathLike) -> bool:
  """Returns whether a name has a hub id's form, and cannot be a path."""
  return (
    isinstance(name, str)
    and _ID.fullmatch(name) is not None
    and not os.path.lexists(name.partition("/")[0])
  )


def download(hub_id: str, *patterns: str, kind: str = "model") -> pathlib.Path:
  """Fetches files into the hub's cache.

  Args:
    hub_id: `OWNER/NAME[/FOLDER][@REVISION]`.
    *patterns: The files' paths in that folder, perhaps with `*`.
    kind: `model` or `dataset`.

  Returns:
    The folder on this machine.
  """
  import huggingface_hub

  parts = _ID.fullmatch(hub_id)
  if parts is None:
    raise errors.UserError(f"{hub_id!r} is not a Hugging Face {kind}'s id.")
  inside = parts["folder"].lstrip("/")
  wanted = [f"{inside}/{pattern}".lstrip("/") for pattern in patterns]
  repo = parts["repo"]
  options: dict[str, Any] = {"revision": parts["at"]}
  if kind != "model":
    options["repo_type"] = kind
  try:
    if len(wanted) == 1 and "*" not in wanted[0]:  # It needs no listing.
      file = huggingface_hub.hf_hub_download(repo, wanted[0], **options)
      root = file[: -len(wanted[0])]
    else:
      root = huggingface_hub.snapshot_download(
        repo, allow_patterns=wanted, **options
      )
  except Exception as error:  # Its HTTP library's errors have no common base.
    cause = " ".join(str(error).split())[:300]
    raise errors.UserError(
      f"{hub_id} is no folder here, and Hugging Face did not serve it "
      f"({type(error).__name__}: {cause}). Check the name; a gated or private "
      f"{kind} needs `hf auth login`."
    ) from None
  return pathlib.Path(str(root)) / inside


def at_commit(hub_id: str, folder: pathlib.Path) -> str:
  """Returns an id for the very commit that `download` put into a folder."""
  # The cache keeps each commit's files under snapshots/COMMIT.
  commit = next(
    path.name
    for path in (folder, *folder.parents)
    if path.parent.name == "snapshots"
  )
  return f"{hub_id.partition('@')[0]}@{commit}"
