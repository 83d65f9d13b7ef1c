"""Puts OpenVLA or OFT together from a Hugging Face folder and side files."""

from collections.abc import Mapping, Sequence
import dataclasses
import functools
import pathlib
import posixpath

from vlatrace_jax import errors
from vlatrace_jax import policy as policy_lib
from vlatrace_jax.models import base
from vlatrace_jax.models import openvla
from vlatrace_jax.models import options as options_lib
from vlatrace_jax.models.checkpoints import gcs
from vlatrace_jax.models.checkpoints import peft
from vlatrace_jax.models.checkpoints import places
from vlatrace_jax.models.checkpoints import tensors
from vlatrace_jax.models.checkpoints import torch_zip
from vlatrace_jax.models.openvla import backbone
from vlatrace_jax.models.openvla import film
from vlatrace_jax.models.openvla import network
from vlatrace_jax.models.openvla import oft
from vlatrace_jax.models.openvla import policy
from vlatrace_jax.models.openvla import prompt
from vlatrace_jax.models.openvla import statistics
from vlatrace_jax.models.openvla import stored as stored_lib
from vlatrace_jax.system import hub
from vlatrace_jax.system import limits

ADAPTER = openvla.ADAPTER
ENV_SEED = 0  # That of both families' LIBERO evaluations.

_TOKENIZER = "tokenizer.model"
# OFT stores neither its cameras nor its horizon. These are its own constants.
_ONE_ARM = {"camera_count": 2, "action_horizon": 8}
_TWO_ARMS = {"camera_count": 3, "action_horizon": 25}
# What OFT's code, and the trainers built on it, leave in a checkpoint.
_OFT_CODE = ("constants.py", "modeling_prismatic.py")
_OFT_CONSTANT = b"NUM_ACTIONS_CHUNK"
_OFT_SETTINGS = ("num_action_chunks", "num_images_in_input", "use_proprio")


def open_policy(
  place: places.Place, options: options_lib.Options
) -> policy.Policy:
  """See `models.load`. Small files are checked before weights are fetched."""
  datasets = _read_statistics(place, options)
  recipe = policy.Recipe(
    **options.given("readout", "center_crop"),
    crop_chosen=bool(options.given("center_crop")),
  )
  folder = place.fetch("model*.safetensors", "*--*checkpoint.pt", *_OFT_CODE)
  side_files = _find_side_files(folder)
  if not side_files:
    if not options.encode_only and options.fine_tuned is None:
      _refuse_discrete_oft(folder)
    names = [option.name for option in openvla.OPTIONS_WITHOUT_OFT]
    if (folder / peft.CONFIG).exists():
      names.append("base_checkpoint")
    options = options.limited_to(names)
  stored, base_model = _find_tensors(place, folder, options)
  for part, file in side_files.items():
    if part == film.SIDE_FILE:
      stored = film.with_towers(stored, torch_zip.in_file(file))
      continue
    for name, tensor in torch_zip.in_file(file).items():
      stored[f"{part}.{name}"] = tensor
  stored = stored_lib.canonical(stored)

  settings = tensors.read_json(base_model.folder / "config.json")
  vlm = stored_lib.backbone_config(stored, settings.get("text_config") or {})
  vlm = _with_pixel_scales(vlm, [folder, base_model.folder])
  config: network.Config | oft.Config
  if side_files:
    config, recipe = _oft_config(stored, vlm, recipe, options)
    widths = {"action": config.action_width, "proprio": config.state_width}
  else:
    padding = settings.get("pad_to_multiple_of", 64)
    config = network.Config(
      vlm, vlm.vocabulary - padding, settings.get("n_action_bins", 256)
    )
    widths = {"action": network.ACTION_WIDTH}
  has_film = getattr(config, "has_film", False)
  if film.SIDE_FILE in side_files and not has_film:
    raise errors.UserError(
      f"{side_files[film.SIDE_FILE]} holds no weights of FiLM. Restore it."
    )
  layout = stored_lib.layout_of(config)
  layout.check(stored, place.address)
  tokenizer_file = find_tokenizer(
    options, [folder, base_model.folder], settings.get("llm_backbone_id")
  )
  origins = {"checkpoint": place.address}
  if has_film:
    origins[policy_lib.UNBLOCKED_PATH] = film.NOTE
  if base_model is not place:
    origins["base_checkpoint"] = base_model.address
  return policy.Policy(
    config,
    base.Weights(functools.partial(layout.read, stored, options.dtype)),
    recipe=recipe,
    tokenizer=prompt.Tokenizer(tokenizer_file, vlm.vocabulary),
    datasets=dataclasses.replace(datasets, widths=widths),
    dtype=options.dtype,
    env_seed=ENV_SEED,
    **options.provenance(
      **origins, norm_stats=datasets.origin, tokenizer=tokenizer_file
    ),
  )


def find_tokenizer(
  options: options_lib.Options,
  folders: Sequence[pathlib.Path],
  language_model: str | None,
) -> pathlib.Path:
  """Returns the chosen tokenizer, else a folder's own, else Llama 2's.

  Args:
    options: What the user has chosen.
    folders: Where to look, in order.
    language_model: The `llm_backbone_id` in the checkpoint's config, if any.
  """
  if given := options.get("tokenizer"):
    return gcs.local_file("tokenizer", given)
  for folder in folders:
    if (folder / _TOKENIZER).is_file():
      return folder / _TOKENIZER
  problem = f"{folders[0]} has no {_TOKENIZER}."
  if str(language_model).startswith("llama2"):
    try:  # Meta's own repository is gated, and OpenVLA's has the same file.
      return hub.download(openvla.BASE_MODEL, _TOKENIZER) / _TOKENIZER
    except errors.UserError as error:
      problem = f"{problem} {error}"
  raise errors.UserError(
    f"{problem} Pass Llama 2's as {errors.option('tokenizer')}; every released "
    "OpenVLA checkpoint has a copy."
  )


def _find_tensors(
  place: places.Place, folder: pathlib.Path, options: options_lib.Options
) -> tuple[tensors.Tensors, places.Place]:
  """Returns the VLM's tensors, and the checkpoint that holds its config."""
  # OFT keeps its adapter in a folder, and OpenVLA's is a checkpoint by itself.
  inside = "" if (folder / peft.CONFIG).exists() else ADAPTER
  if tensors.has_shards(folder) or not (folder / inside).is_dir():
    if options.given("base_checkpoint") and not options.shared:
      raise errors.UserError(
        f"{place.address} has its adapter merged; leave out "
        f"{errors.option('base_checkpoint')}."
      )
    return tensors.in_shards(folder), place
  base_model = peft.find_base(folder / inside, options.get("base_checkpoint"))
  config = tensors.read_json(base_model.folder / "config.json")
  if config.get("model_type", "openvla") != "openvla" or "type" in config:
    raise errors.UserError(
      f"{place.address} is an adapter without a config.json, and its base "
      f"{base_model.address} is no OpenVLA. Name the folder that training "
      "saved, or merge the adapter with PEFT."
    )
  merged = peft.merged(
    tensors.in_shards(base_model.fetch("model*.safetensors")),
    place.fetch(posixpath.join(inside, "adapter_*")) / inside,
  )
  return merged, base_model


def _oft_config(
  stored: tensors.Tensors,
  vlm: backbone.Config,
  recipe: policy.Recipe,
  options: options_lib.Options,
) -> tuple[oft.Config, policy.Recipe]:
  config = stored_lib.oft_config(stored, vlm, horizon=1)
  has_two_arms = config.action_width == policy.TWO_ARM_ACTION_WIDTH
  usual = _TWO_ARMS if has_two_arms else _ONE_ARM
  horizon = options.count(
    "action_horizon",
    usual["action_horizon"],
    most=limits.MOST["action_horizon"],
  )
  recipe = dataclasses.replace(
    recipe,
    camera_count=options.get("camera_count", usual["camera_count"]),
    replan_steps=options.count("replan_steps", horizon, most=horizon),
  )
  return dataclasses.replace(config, horizon=horizon), recipe


def _read_statistics(
  place: places.Place, options: options_lib.Options
) -> statistics.PerDataset:
  if options.fine_tuned is not None:
    return options.fine_tuned_of(policy.Policy).datasets
  file = place.folder / statistics.FILE_NAME
  if given := options.get("norm_stats"):
    file = gcs.local_file("norm_stats", given)
  if file.exists():
    stored = tensors.read_json(file)
  else:  # A fine-tune's config keeps those of its base model, so it comes last.
    file = place.folder / "config.json"
    config = tensors.read_json(file) if file.exists() else {}
    stored = config.get("norm_stats") or {}
  return statistics.PerDataset(
    stored, origin=str(file), widths={}, given=options.get("unnorm_key")
  )


def _find_side_files(folder: pathlib.Path) -> Mapping[str, pathlib.Path]:
  """Returns OFT's head, state projector and towers, or none for OpenVLA."""
  for file in folder.glob("noisy_action_projector--*"):
    raise errors.UserError(
      f"{folder} holds {file.name}, so it was trained with a diffusion head, "
      "which cannot be run. Use a checkpoint with the L1 head."
    )
  found = {}
  for part in ("action_head", "proprio_projector", film.SIDE_FILE):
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


def _refuse_discrete_oft(folder: pathlib.Path) -> None:
  """Refuses an OFT that has no side files, and so looks like an OpenVLA."""
  if folder.name == ADAPTER and (folder / peft.CONFIG).exists():
    raise errors.UserError(
      f"{folder} is only the adapter of an OpenVLA-OFT checkpoint. Name the "
      "folder above it."
    )
  file = folder / "config.json"
  config = tensors.read_json(file) if file.exists() else {}
  signs = [f"{name} in {file.name}" for name in _OFT_SETTINGS if name in config]
  signs += [
    name
    for name in _OFT_CODE
    if (folder / name).is_file()
    and _OFT_CONSTANT in (folder / name).read_bytes()
  ]
  if signs:
    raise errors.UserError(
      f"{folder} has OpenVLA-OFT's {' and '.join(signs)} but no action head, "
      "so it seems to be OFT with discrete actions, which cannot be run. If it "
      "is a plain OpenVLA that OFT's code has touched, remove those."
    )


def _with_pixel_scales(
  vlm: backbone.Config, folders: list[pathlib.Path]
) -> backbone.Config:
  files = [folder / "preprocessor_config.json" for folder in folders]
  file = next(filter(pathlib.Path.exists, files), files[0])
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
