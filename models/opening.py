"""Finds out what kind of checkpoint a user has named, and opens it."""

from collections.abc import Collection, Mapping
from typing import Any

from vlatrace_jax import errors
from vlatrace_jax import models
from vlatrace_jax import policy
from vlatrace_jax import precision
from vlatrace_jax.models.pi05 import loading as openpi_loading
from vlatrace_jax.models.tiny import folder as tiny_folder
from vlatrace_jax.system import files

_OPENPI_OPTIONS = (
  *("openpi_config", "action_horizon", "state_in_prompt"),
  *("extra_delta_transform", "replan_steps", "tokenizer", "norm_stats"),
)


def open_policy(
  checkpoint: files.PathLike, options: Mapping[str, Any]
) -> policy.Policy:
  """See `models.load`. An option that was left out is None."""
  given = {name: it for name, it in options.items() if it is not None}
  dtype = precision.choose(given.pop("dtype", None))
  if folder := tiny_folder.find(checkpoint):
    stage = tiny_folder.Stage(folder)
    _refuse_others(checkpoint, given, stage.family.options)
    built_in = folder.is_relative_to(tiny_folder.SHIPPED)
    name = f"{folder.parent.name}/{folder.name}" if built_in else str(folder)
    return stage.open_policy(name, dtype, **given)
  _refuse_others(checkpoint, given, _OPENPI_OPTIONS)
  return openpi_loading.open_policy(
    checkpoint, dtype=dtype, **{name: options[name] for name in _OPENPI_OPTIONS}
  )


def default_suites(checkpoint: files.PathLike | None) -> tuple[str, ...]:
  """Returns the suites that a checkpoint was made for, downloading nothing."""
  folder = tiny_folder.find(checkpoint or models.DEFAULT)
  return tiny_folder.Stage(folder).suites if folder else ()


def _refuse_others(
  checkpoint: files.PathLike, given: Collection[str], known: Collection[str]
) -> None:
  for name in given:
    if name not in known:
      raise errors.UserError(
        f"--{name} does not apply to --checkpoint={checkpoint}, which takes "
        f"{', '.join(f'--{it}' for it in (*known, 'dtype'))}. Leave it out, or "
        "name another checkpoint."
      )
