"""Puts a π0.5 policy together from an openpi checkpoint and its side files."""

import functools
import logging
import os
import pathlib

from vlatrace_jax import errors
from vlatrace_jax import precision
from vlatrace_jax.models.checkpoints import gcs
from vlatrace_jax.models.pi05 import network
from vlatrace_jax.models.pi05 import openpi_folder
from vlatrace_jax.models.pi05 import openpi_weights
from vlatrace_jax.models.pi05 import policy
from vlatrace_jax.models.pi05 import prompt
from vlatrace_jax.models.pi05 import recipe as recipe_lib
from vlatrace_jax.models.pi05 import statistics as statistics_lib
from vlatrace_jax.system import files

_PALIGEMMA_TOKENIZER = "gs://big_vision/paligemma_tokenizer.model"
# The address ends alike in its bucket and in openpi's cache. The rates are from
# openpi's LIBERO example.
_RELEASED = "openpi-assets/checkpoints/pi05_libero/params"
_PUBLISHED = {
  "libero_spatial": 0.988,
  "libero_object": 0.982,
  "libero_goal": 0.980,
  "libero_10": 0.924,
}

_log = logging.getLogger(__name__)


def open_policy(
  checkpoint: files.PathLike,
  *,
  openpi_config: str | None,
  action_horizon: int | None,
  state_in_prompt: bool | None,
  extra_delta_transform: bool | None,
  replan_steps: int | None,
  tokenizer: files.PathLike | None,
  norm_stats: files.PathLike | None,
  dtype: str | None,
) -> policy.Policy:
  """See `models.load`. What is quick to check is checked first."""
  dtype = precision.choose(dtype)
  folder = openpi_folder.find(checkpoint)
  recipe, recipe_origin = recipe_lib.resolve(
    folder.step.split("/"),
    openpi_config,
    action_horizon=action_horizon,
    state_in_prompt=state_in_prompt,
    extra_delta_transform=extra_delta_transform,
  )
  statistics_file = _find_statistics(folder, recipe, norm_stats)
  statistics = statistics_lib.read(statistics_file)
  tokenizer_file = None
  if tokenizer is not None:
    tokenizer_file = gcs.local_file("--tokenizer", tokenizer)
  stored = openpi_weights.Checkpoint(folder.local_params())
  tokenizer_file = tokenizer_file or _find_tokenizer(folder, stored.config)
  return policy.Policy(
    stored.config,
    functools.partial(stored.read, dtype),
    recipe=recipe,
    tokenizer=_read_tokenizer(tokenizer_file, stored.config),
    statistics=statistics,
    dtype=dtype,
    replan_steps=policy.REPLAN_STEPS if replan_steps is None else replan_steps,
    origins={
      "checkpoint": folder.address,
      "openpi_config": recipe_origin,
      "norm_stats": str(statistics_file),
      "tokenizer": str(tokenizer_file),
    },
    published_rates=_PUBLISHED if folder.address.endswith(_RELEASED) else {},
  )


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


def _find_tokenizer(
  folder: openpi_folder.Folder, config: network.Config
) -> pathlib.Path:
  own = []
  if folder.bucket is None:
    step = pathlib.Path(folder.step)
    own = [
      *step.glob("*tokenizer.model"),
      *step.glob("assets/**/*tokenizer.model"),
    ]
  if len(own) == 1:
    return own[0]
  if own:
    raise errors.UserError(
      f"The checkpoint has several tokenizers: {', '.join(map(str, own))}. "
      "Choose one with --tokenizer."
    )
  if config.vocabulary != network.FULL_SIZE.vocabulary:
    raise errors.UserError(
      f"{folder.address} has a vocabulary of {config.vocabulary}, which is not "
      "PaliGemma's. Pass its SentencePiece model as --tokenizer."
    )
  try:
    return gcs.local_file("--tokenizer", _PALIGEMMA_TOKENIZER)
  except errors.UserError as error:
    raise errors.UserError(f"{error} The flag is --tokenizer.") from None


def _read_tokenizer(
  file: pathlib.Path, config: network.Config
) -> prompt.Tokenizer:
  tokenizer = prompt.Tokenizer(file)
  sizes = (
    f"The tokenizer {file} has {tokenizer.size} pieces and the checkpoint "
    f"{config.vocabulary}"
  )
  if tokenizer.size > config.vocabulary:
    raise errors.UserError(f"{sizes}. Pass the right one as --tokenizer.")
  # Tables are often padded to a round size.
  if config.vocabulary - tokenizer.size >= 128:
    _log.warning(
      "%s. Unless it was trained with this one, it cannot read its prompts.",
      sizes,
    )
  return tokenizer
