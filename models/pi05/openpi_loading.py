"""Opens π0.5 or π0 from an openpi checkpoint and its side files."""

import os
import pathlib

from vlatrace_jax import errors
from vlatrace_jax.models import embodiment as embodiment_lib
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

_RECIPE_OPTIONS = (
  "action_horizon",
  "state_in_prompt",
  "extra_delta_transform",
  "camera_names",
  "delta_mask",
  "adapt_to_pi",
)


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
  named, given = options.get("openpi_config"), options.given(*_RECIPE_OPTIONS)
  recipe, recipe_origin = recipe_lib.resolve(
    folder.step.split("/"), named, **given
  )
  statistics_file = _find_statistics(folder, recipe, options.get("norm_stats"))
  # People turn π0's configs into π0.5's, and keep their names.
  may_be_either = recipe.family == "pi0" and named is None
  if recipe.family and not may_be_either:  # Fail before the download.
    _read_robot(statistics_file, recipe, recipe.family, options)
  if (tokenizer := options.get("tokenizer")) is not None:
    gcs.local_file("tokenizer", tokenizer)
  stored = _find_weights(folder)
  if may_be_either and stored.config.family != "pi0":
    recipe, recipe_origin = recipe_lib.resolve([], None, **given)
  statistics, embodiment = _read_robot(
    statistics_file, recipe, recipe.family or stored.config.family, options
  )
  return loading.make_policy(
    stored,
    options,
    recipe=recipe,
    statistics=statistics,
    embodiment=embodiment,
    replan_steps=options.get("replan_steps", recipe.replan_steps),
    openpi_config=recipe_origin,
    norm_stats=statistics_file,
  )


def _read_robot(
  file: pathlib.Path,
  recipe: recipe_lib.Recipe,
  family: str,
  options: options_lib.Options,
) -> tuple[statistics_lib.Statistics, embodiment_lib.Embodiment]:
  """Returns the statistics, and the robot that they and the recipe describe."""
  state, actions = (
    statistics_lib.read(file, name, width=width, by_moments=family == "pi0")
    for name, width in [
      ("state", recipe.state_width),
      ("actions", recipe.action_width),
    ]
  )
  widths = (len(state.scaling.low), len(actions.scaling.low))
  if recipe.state_width == policy.CALVIN_STATE_WIDTH:
    widths = embodiment_lib.LIBERO_WIDTHS  # It is sent one value more.
  cameras, aliases = embodiment_lib.name_cameras(
    recipe.cameras, is_libero_shaped=widths == embodiment_lib.LIBERO_WIDTHS
  )
  embodiment = embodiment_lib.Embodiment(
    cameras=cameras,
    aliases=aliases,
    state_width=widths[0],
    action_width=widths[1],
    relative=recipe.delta_mask,
    gripper=options.get("gripper"),
    state_ranges=state.ranges,
    # An adapted ALOHA's are not in the robot's units.
    action_ranges=() if recipe.adapt_to_pi else actions.ranges,
  )
  return statistics_lib.Statistics(state.scaling, actions.scaling), embodiment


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
