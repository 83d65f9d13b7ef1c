"""Opens π0.5 from an openpi checkpoint and its side files."""

import os
import pathlib

from vlatrace_jax import errors
from vlatrace_jax.models import options as options_lib
from vlatrace_jax.models.checkpoints import gcs
from vlatrace_jax.models.checkpoints import orbax_store
from vlatrace_jax.models.checkpoints import places
from vlatrace_jax.models.checkpoints import tensors
from vlatrace_jax.models.pi05 import loading
from vlatrace_jax.models.pi05 import openpi_folder
from vlatrace_jax.models.pi05 import openpi_weights
from vlatrace_jax.models.pi05 import policy
from vlatrace_jax.models.pi05 import recipe as recipe_lib
from vlatrace_jax.models.pi05 import statistics as statistics_lib
from vlatrace_jax.models.pi05 import torch_weights
from vlatrace_jax.system import files


def open_policy(
  place: places.Place, options: options_lib.Options
) -> policy.Policy:
  """See `models.load`. Small files are checked before weights are fetched."""
  folder = openpi_folder.find(
    place.fetch("*") if place.on_hub else options.checkpoint
  )
  if options.encode_only:
    return loading.make_encoder(_find_weights(folder), options)
  if options.fine_tuned is not None:
    return loading.make_like_fine_tuned(_find_weights(folder), options)
  recipe, recipe_origin = recipe_lib.resolve(
    folder.step.split("/"),
    options.get("openpi_config"),
    **options.given(
      "action_horizon", "state_in_prompt", "extra_delta_transform"
    ),
  )
  statistics_file = _find_statistics(folder, recipe, options.get("norm_stats"))
  statistics = statistics_lib.read(statistics_file, recipe.state_width)
  if (tokenizer := options.get("tokenizer")) is not None:
    gcs.local_file("tokenizer", tokenizer)
  return loading.make_policy(
    _find_weights(folder),
    options,
    recipe=recipe,
    statistics=statistics,
    replan_steps=options.get("replan_steps", policy.REPLAN_STEPS),
    openpi_config=recipe_origin,
    norm_stats=statistics_file,
  )


def _find_weights(folder: openpi_folder.Folder) -> loading.Stored:
  step = None if folder.bucket else pathlib.Path(folder.step)
  if not folder.params.endswith(tensors.SINGLE):
    found = openpi_weights.Checkpoint(orbax_store.Store(folder.local_params()))
    return loading.Stored(
      found.config, found.read, address=folder.address, folder=step
    )
  weights = torch_weights.canonical(
    tensors.in_file(gcs.local_file("checkpoint", folder.address))
  )
  config = torch_weights.config_of(weights, acts=True)
  return loading.from_torch(
    weights, config, address=folder.address, folder=step
  )


def _find_statistics(
  folder: openpi_folder.Folder,
  recipe: recipe_lib.Recipe,
  chosen: files.PathLike | None,
) -> pathlib.Path:
  if chosen is not None and gcs.is_address(chosen):
    return gcs.local_file("norm_stats", chosen)
  assets = folder.local_assets()
  if chosen is None:
    return statistics_lib.choose(assets, recipe.asset_id)
  own = statistics_lib.candidates(assets)
  path = files.user_path("norm_stats", chosen)
  if path.is_file():
    return path
  if os.fspath(chosen) in own:
    return own[os.fspath(chosen)]
  if path.is_dir():
    return statistics_lib.choose(path, recipe.asset_id)
  raise options_lib.NotFineTunedError(
    f"{errors.option('norm_stats')}={chosen} is neither a file, a folder nor "
    f"one of the checkpoint's asset ids ({', '.join(own) or 'it has none'})."
  )
