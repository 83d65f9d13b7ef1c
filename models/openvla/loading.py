"""Puts OpenVLA or OFT together from a Hugging Face folder and side files."""

from collections.abc import Mapping
import dataclasses
import functools
import pathlib
from typing import Any

from vlatrace_jax import errors
from vlatrace_jax.models import base
from vlatrace_jax.models import options as options_lib
from vlatrace_jax.models.checkpoints import gcs
from vlatrace_jax.models.checkpoints import peft
from vlatrace_jax.models.checkpoints import places
from vlatrace_jax.models.checkpoints import tensors
from vlatrace_jax.models.checkpoints import torch_zip
from vlatrace_jax.models.openvla import backbone
from vlatrace_jax.models.openvla import network
from vlatrace_jax.models.openvla import oft
from vlatrace_jax.models.openvla import policy
from vlatrace_jax.models.openvla import prompt
from vlatrace_jax.models.openvla import statistics
from vlatrace_jax.models.openvla import stored as stored_lib

ADAPTER = "lora_adapter"
ENV_SEED = 0  # That of both families' LIBERO evaluations.

_COMMON = ("tokenizer", "norm_stats", "unnorm_key", "readout", "center_crop")
_OF_OFT = ("camera_count", "action_horizon", "replan_steps", "base_checkpoint")
# OFT stores neither its cameras nor its horizon. These are its own constants.
_FOR_ONE_ARM, _FOR_TWO_ARMS = (2, 8), (3, 25)
_OTHER_MODELS = {
  "vision_backbone": "FiLM",
  "noisy_action_projector": "a diffusion head",
}


def open_policy(
  place: places.Place, options: options_lib.Options
) -> policy.Policy:
  """See `models.load`. What is quick to check is checked first."""
  choices = _read_statistics(place, options)
  recipe = policy.Recipe(**options.given("readout", "center_crop"))
  crop_chosen = bool(options.given("center_crop"))
  recipe = dataclasses.replace(recipe, crop_chosen=crop_chosen)
  folder = place.fetch("model*.safetensors", "*--*checkpoint.pt")
  side_files = _find_side_files(folder)
  options.allow(*_COMMON, *(_OF_OFT if side_files else ()))
  home = place
  if tensors.has_shards(folder) or not (folder / ADAPTER).is_dir():
    if "base_checkpoint" in options.given("base_checkpoint"):
      raise errors.UserError(
        f"{place.address} has its adapter merged; leave out --base_checkpoint."
      )
    stored = tensors.in_shards(folder)
  else:
    home = _find_base(folder / ADAPTER, options.get("base_checkpoint"))
    stored = peft.merged(
      tensors.in_shards(home.fetch("model*.safetensors")),
      place.fetch(f"{ADAPTER}/*") / ADAPTER,
    )
  for part, file in side_files.items():
    stored |= {f"{part}.{k}": v for k, v in torch_zip.in_file(file).items()}
  stored = stored_lib.canonical(stored)

  settings = tensors.read_json(home.folder / "config.json")
  vlm = stored_lib.backbone_config(stored, settings.get("text_config") or {})
  vlm = _with_pixel_scales(vlm, [folder, home.folder])
  config: network.Config | oft.Config
  if side_files:
    two_arms = stored_lib.oft_config(stored, vlm, 1).action_width == 14
    cameras, horizon = _FOR_TWO_ARMS if two_arms else _FOR_ONE_ARM
    horizon = options.count("action_horizon", horizon)
    config = stored_lib.oft_config(stored, vlm, horizon)
    widths = {"action": config.action_width, "proprio": config.state_width}
    recipe = dataclasses.replace(
      recipe,
      camera_count=options.get("camera_count", cameras),
      replan_steps=options.count("replan_steps", horizon, most=horizon),
    )
  else:
    padding = settings.get("pad_to_multiple_of", 64)
    config = network.Config(
      vlm, vlm.vocabulary - padding, settings.get("n_action_bins", 256)
    )
    widths = {"action": network.ACTION_WIDTH}
  layout = stored_lib.layout_of(config)
  layout.check(stored, place.address)
  tokenizer_file = find_tokenizer(options, folder, home.folder)
  return policy.Policy(
    config,
    base.Weights(functools.partial(layout.read, stored, options.dtype)),
    recipe=recipe,
    tokenizer=prompt.Tokenizer(tokenizer_file, vlm.vocabulary),
    choices=dataclasses.replace(choices, widths=widths),
    dtype=options.dtype,
    origins={
      "checkpoint": place.address,
      **({"base_checkpoint": home.address} if home is not place else {}),
      "norm_stats": choices.origin,
      "tokenizer": str(tokenizer_file),
    },
    env_seed=ENV_SEED,
    published_rates=options.published_rates,
  )


def find_tokenizer(
  options: options_lib.Options, *folders: pathlib.Path
) -> pathlib.Path:
  """Returns `--tokenizer`, or else the first folder's own that exists."""
  if given := options.get("tokenizer"):
    return gcs.local_file("--tokenizer", given)
  for folder in folders:
    if (folder / "tokenizer.model").is_file():
      return folder / "tokenizer.model"
  raise errors.UserError(
    f"{folders[0]} has no tokenizer.model. Pass Llama 2's as --tokenizer; "
    "every released OpenVLA checkpoint has a copy."
  )


def _read_statistics(
  place: places.Place, options: options_lib.Options
) -> statistics.Choices:
  file = place.folder / statistics.FILE_NAME
  if given := options.get("norm_stats"):
    file = gcs.local_file("--norm_stats", given)
  if file.exists():
    stored = tensors.read_json(file)
  else:  # A fine-tune's config keeps those of its base model, so it comes last.
    file = place.folder / "config.json"
    stored = tensors.read_json(file).get("norm_stats") or {}
  return statistics.Choices(stored, str(file), {}, options.get("unnorm_key"))


def _find_side_files(folder: pathlib.Path) -> Mapping[str, pathlib.Path]:
  """Returns OFT's head and state projector, or nothing for OpenVLA."""
  for part, what in _OTHER_MODELS.items():
    for file in folder.glob(f"{part}--*"):
      raise errors.UserError(
        f"{folder} holds {file.name}, so it was trained with {what}, which "
        "cannot be run. Use a checkpoint with the L1 head and without FiLM."
      )
  found = {}
  for part in ("action_head", "proprio_projector"):
    files = sorted(folder.glob(f"{part}--*checkpoint.pt"))
    if len(files) > 1:
      raise errors.UserError(
        f"{folder} holds {' and '.join(file.name for file in files)}. Keep "
        "only the one that was saved with its weights."
      )
    if files:
      found[part] = files[0]
  if "action_head" not in found and (found or (folder / ADAPTER).is_dir()):
    raise errors.UserError(
      f"{folder} is an OpenVLA-OFT checkpoint without its "
      "action_head--*_checkpoint.pt. Restore that file; OFT with discrete "
      "actions cannot be run."
    )
  if len({file.name.partition("--")[2] for file in found.values()}) > 1:
    raise errors.UserError(
      f"{' and '.join(file.name for file in found.values())} in {folder} are "
      "of different steps. Use those that were saved together."
    )
  return found


def _find_base(adapter: pathlib.Path, given: Any) -> places.Place:
  named = given or tensors.read_json(adapter / peft.CONFIG).get(
    "base_model_name_or_path"
  )
  home = places.find(named, "--base_checkpoint") if named else None
  if home is None or not (home.folder / "config.json").is_file():
    raise errors.UserError(
      f"{adapter} is an unmerged adapter for {named}, which is not here. Name "
      "that model as --base_checkpoint, such as openvla/openvla-7b."
    )
  return home


def _with_pixel_scales(
  vlm: backbone.Config, folders: list[pathlib.Path]
) -> backbone.Config:
  files = [folder / "preprocessor_config.json" for folder in folders]
  file = next((it for it in files if it.exists()), files[0])
  processor = tensors.read_json(file)
  try:
    # Not `means` and `stds`: the model is run with these rounded ones.
    dino, siglip = processor["tvf_normalize_params"]
    return dataclasses.replace(
      vlm,
      pixel_means=(tuple(dino["mean"]), tuple(siglip["mean"])),
      pixel_deviations=(tuple(dino["std"]), tuple(siglip["std"])),
    )
  except (KeyError, TypeError, ValueError):
    raise errors.UserError(
      f"{file} lacks tvf_normalize_params for two towers. Restore it."
    ) from None
