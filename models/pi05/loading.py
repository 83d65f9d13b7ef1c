"""Puts a π0.5 policy together from an openpi checkpoint and its side files."""

from collections.abc import Callable
import functools
import os
import pathlib
from typing import Any

from vlatrace_jax import errors
from vlatrace_jax.models import base
from vlatrace_jax.models import options as options_lib
from vlatrace_jax.models import released
from vlatrace_jax.models.checkpoints import gcs
from vlatrace_jax.models.checkpoints import orbax_store
from vlatrace_jax.models.checkpoints import tensors
from vlatrace_jax.models.pi05 import network
from vlatrace_jax.models.pi05 import openpi_folder
from vlatrace_jax.models.pi05 import openpi_weights
from vlatrace_jax.models.pi05 import policy
from vlatrace_jax.models.pi05 import prompt
from vlatrace_jax.models.pi05 import recipe as recipe_lib
from vlatrace_jax.models.pi05 import statistics as statistics_lib
from vlatrace_jax.models.pi05 import torch_weights
from vlatrace_jax.system import files

_RECIPE = ("action_horizon", "state_in_prompt", "extra_delta_transform")
# The address ends alike in its bucket and in openpi's cache. The rates are from
# openpi's LIBERO example.
_RELEASED = "openpi-assets/checkpoints/pi05_libero/params"
_PUBLISHED = {
  "libero_spatial": 0.988,
  "libero_object": 0.982,
  "libero_goal": 0.980,
  "libero_10": 0.924,
}


def open_policy(
  checkpoint: files.PathLike, options: options_lib.Options
) -> policy.Policy:
  """See `models.load`. What is quick to check is checked first."""
  options.allow(
    *_RECIPE, "openpi_config", "replan_steps", "tokenizer", "norm_stats"
  )
  folder = openpi_folder.find(checkpoint)
  step = None if folder.bucket else pathlib.Path(folder.step)
  if options.encode_only:
    return policy.encoder(*_open_weights(folder), step, folder.address, options)
  recipe, recipe_origin = recipe_lib.resolve(
    folder.step.split("/"),
    options.get("openpi_config"),
    **options.given(*_RECIPE),
  )
  statistics_file = _find_statistics(folder, recipe, options.get("norm_stats"))
  statistics = statistics_lib.read(statistics_file, recipe.state_width)
  given = options.get("tokenizer")
  if given is not None:
    given = gcs.local_file("--tokenizer", given)
  config, read = _open_weights(folder)
  tokenizer_file = prompt.find(given, step, config.vocabulary)
  return policy.Policy(
    config,
    base.Weights(functools.partial(read, options.dtype)),
    recipe=recipe,
    tokenizer=prompt.Tokenizer(tokenizer_file, config.vocabulary),
    statistics=statistics,
    dtype=options.dtype,
    replan_steps=options.get("replan_steps", policy.REPLAN_STEPS),
    origins={
      "checkpoint": folder.address,
      "openpi_config": recipe_origin,
      "norm_stats": str(statistics_file),
      "tokenizer": str(tokenizer_file),
    },
    published_rates=_PUBLISHED if folder.address.endswith(_RELEASED) else {},
    suites=(released.CALVIN,) if recipe.state_width == 7 else (),
  )


def _open_weights(
  folder: openpi_folder.Folder,
) -> tuple[network.Config, Callable[[str], tuple[Any, str]]]:
  """Returns the sizes, and what reads the weights in a precision."""
  if not folder.params.endswith(tensors.SINGLE):
    found = openpi_weights.Checkpoint(orbax_store.Store(folder.local_params()))
    return found.config, found.read
  stored = torch_weights.canonical(
    tensors.in_file(gcs.local_file("--checkpoint", folder.address))
  )
  config = torch_weights.config_of(stored, acts=True)
  layout = torch_weights.layout_of(config)
  layout.check(stored, folder.address)
  return config, functools.partial(layout.read, stored)


def _find_statistics(
  folder: openpi_folder.Folder,
  recipe: recipe_lib.Recipe,
  chosen: files.PathLike | None,
) -> pathlib.Path:
  if chosen is not None and gcs.is_address(chosen):
    return gcs.local_file("--norm_stats", chosen)
  assets = folder.local_assets()
  if chosen is None:
    return statistics_lib.choose(assets, recipe.asset_id)
  own = statistics_lib.candidates(assets)
  path = files.user_path("--norm_stats", chosen)
  if path.is_file():
    return path
  if os.fspath(chosen) in own:
    return own[os.fspath(chosen)]
  if path.is_dir():
    return statistics_lib.choose(path, recipe.asset_id)
  raise errors.UserError(
    f"--norm_stats={chosen} is neither a file, a folder nor one of the "
    f"checkpoint's asset ids ({', '.join(own) or 'it has none'})."
  )
