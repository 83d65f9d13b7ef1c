"""Opens a lerobot checkpoint as the last release did, to resume its folders."""

from collections.abc import Callable, Mapping
import dataclasses
from typing import Any

from vlatrace_jax.models import base
from vlatrace_jax.models import embodiment
from vlatrace_jax.models import options as options_lib


def as_before(
  open_policy: Callable[[options_lib.Options], base.Policy],
  options: options_lib.Options,
  settings: Mapping[str, Any],
  stored: Mapping[str, Any],
  *,
  tokenizer: str | None = None,
) -> tuple[base.Policy, str] | None:
  """Implements `base.Policy.reopen_as_before`, for a policy of LIBERO's shape.

  The last release fed the main camera and then the wrist's, whatever the
  processors said.

  Args:
    open_policy: The family's loader, for this checkpoint.
    options: What it was opened with.
    settings: Those that it has now.
    stored: Those of the folder.
    tokenizer: The one that the last release took, if that was another.
  """
  earlier = {}
  if "camera_names" in settings and "camera_names" not in stored:
    earlier["camera_names"] = ",".join(embodiment.LIBERO_CAMERAS)
  if tokenizer and stored.get("tokenizer") not in (None, settings["tokenizer"]):
    earlier["tokenizer"] = tokenizer
  kept = {name: earlier[name] for name in earlier if not options.given(name)}
  if not kept:
    return None
  note = "; ".join(
    f"{name} stays {value}, as this folder began, though the checkpoint's "
    "files say otherwise"
    for name, value in kept.items()
  )
  chosen = {**options.chosen, **kept}
  return open_policy(dataclasses.replace(options, chosen=chosen)), note
