"""Opens SmolVLA from a lerobot folder, and SmolVLM2 from `transformers`'."""

import dataclasses
import functools
import hashlib
import json
import logging
import pathlib
from typing import Any

from vlatrace_jax import errors
from vlatrace_jax.models import base
from vlatrace_jax.models import embodiment
from vlatrace_jax.models import options as options_lib
from vlatrace_jax.models.checkpoints import gcs
from vlatrace_jax.models.checkpoints import lerobot
from vlatrace_jax.models.checkpoints import lerobot_processors
from vlatrace_jax.models.checkpoints import lerobot_weights
from vlatrace_jax.models.checkpoints import places
from vlatrace_jax.models.checkpoints import tensors
from vlatrace_jax.models.smolvla import backbone
from vlatrace_jax.models.smolvla import policy
from vlatrace_jax.models.smolvla import prompt
from vlatrace_jax.models.smolvla import sizes
from vlatrace_jax.models.smolvla import stored as stored_lib
from vlatrace_jax.system import hub

NEWLINE_STEP = "smolvla_new_line_processor"

_CONFIG = "config.json"
# Entries of the config that change the actions and leave the weights alone.
_RECORDED = (
  "num_steps",
  "min_period",
  "max_period",
  "add_image_special_tokens",
)
_LONGEST_USUAL_REPLAN = 10


def open_policy(
  place: places.Place, options: options_lib.Options
) -> policy.Encoder:
  """See `models.load`. Small files are checked before weights are fetched."""
  folder = place.folder
  settings = {**sizes.LEROBOT_DEFAULTS, **tensors.read_json(folder / _CONFIG)}
  with lerobot.reading(folder):
    vlm_name = settings["vlm_model_name"]
    step = lerobot.steps(folder).get("tokenizer_processor", {})
    text = {"max_length": settings["tokenizer_max_length"]}
    text |= step.get("config", {})
    if not options.encode_only:
      _refuse_unimplemented(folder, settings, text)
      processors, horizon, replan_steps = _read_recipe(place, settings, options)
    vlm_file = _find("vlm_config", _CONFIG, options, folder, vlm_name)
    vlm = sizes.BackboneSettings.read(vlm_file)
    tokenizer_name = text.get("tokenizer_name") or vlm_name
    tokenizer_file = _find(
      "tokenizer", prompt.FILE_NAME, options, folder, tokenizer_name
    )

    stored, origins = lerobot_weights.find(place, options, stored_lib.canonical)
    origins |= {"vlm_config": str(vlm_file)}
    encoder = sizes.of_backbone(stored, vlm, settings)
    tokenizer = prompt.Tokenizer(tokenizer_file, encoder.vocabulary)
    encoder = dataclasses.replace(
      encoder, markers=_markers(settings, tokenizer)
    )
    if options.encode_only:
      return _make_encoder(place, options, stored, encoder, tokenizer, origins)
    encoder = dataclasses.replace(encoder, cameras=processors.embodiment.roles)
    config = sizes.of_smolvla(stored, encoder, settings)

  layout = stored_lib.layout_of(config)
  layout.check(stored, place.address)
  recorded = {name: settings[name] for name in _RECORDED}
  return policy.Policy(
    config,
    base.Weights(functools.partial(layout.read, stored, options.dtype)),
    processors=processors,
    horizon=horizon,
    replan_steps=replan_steps,
    text_slots=errors.check_count("Its max_length", text["max_length"]),
    settings=recorded | {"vlm_config": _digest_of_running(encoder)},
    tokenizer=tokenizer,
    dtype=options.dtype,
    **options.provenance(
      checkpoint=place.address,
      **origins,
      norm_stats=processors.file,
      tokenizer=tokenizer_file,
    ),
  )


def open_smolvlm(
  place: places.Place, options: options_lib.Options
) -> policy.Encoder:
  """Opens SmolVLM2 as `transformers` saves it. It only encodes."""
  vlm = sizes.BackboneSettings.read(place.folder / _CONFIG)
  tokenizer_file = _find(
    "tokenizer", prompt.FILE_NAME, options, place.folder, "."
  )
  stored = stored_lib.canonical(
    tensors.in_shards(place.fetch("model*.safetensors"))
  )
  config = sizes.of_smolvlm(stored, vlm)
  tokenizer = prompt.Tokenizer(tokenizer_file, config.vocabulary)
  return _make_encoder(place, options, stored, config, tokenizer, origins={})


def _refuse_unimplemented(
  folder: pathlib.Path, settings: sizes.Settings, text: sizes.Settings
) -> None:
  lerobot.require(
    folder,
    settings,
    adapt_to_pi_aloha=False,
    use_delta_joint_actions_aloha=False,
  )
  if (settings.get("rtc_config") or {"enabled": False}).get("enabled", True):
    lerobot.require(folder, settings, rtc_config=None)
  steps = lerobot.steps(folder)
  is_usual = text.get("truncation", True) and (
    NEWLINE_STEP in steps or "tokenizer_processor" not in steps
  )
  if not is_usual:
    raise errors.UserError(
      f"{folder / lerobot.PREPROCESSOR} does not end the task with a newline, "
      "or does not truncate it. Only SmolVLA's usual prompt can be run; "
      "restore that file from the checkpoint."
    )


def _read_recipe(
  place: places.Place, settings: sizes.Settings, options: options_lib.Options
) -> tuple[lerobot_processors.Processors, int, int]:
  """Returns the processors, a chunk's length and how much of it is executed."""
  if options.fine_tuned is not None:
    fine_tuned = options.fine_tuned_of(policy.Policy)
    described = fine_tuned.description
    horizon = described.noise_shape[0]
    return fine_tuned.processors, horizon, described.replan_steps
  processors = lerobot_processors.read(
    place.folder, settings, options, own_steps=[NEWLINE_STEP]
  )
  horizon = errors.check_count("Its chunk_size", settings["chunk_size"])
  replan_steps = options.count(
    "replan_steps", settings["n_action_steps"], most=horizon
  )
  trained = processors.embodiment
  if (
    replan_steps > _LONGEST_USUAL_REPLAN
    and not options.given("replan_steps")
    and (trained.state_width, trained.action_width) == embodiment.LIBERO_WIDTHS
  ):
    logging.getLogger(__name__).warning(
      "%s executes %d actions of each chunk, as its config says. On LIBERO, "
      "long chunks are reported to score far lower than %d. Choose with %s.",
      place.address,
      replan_steps,
      _LONGEST_USUAL_REPLAN,
      errors.option("replan_steps"),
    )
  return processors, horizon, replan_steps


def _find(
  option: str,
  file_name: str,
  options: options_lib.Options,
  folder: pathlib.Path,
  model_name: str,
) -> pathlib.Path:
  """Returns the chosen file, else that of a model which a checkpoint names."""
  if given := options.get(option):
    return gcs.local_file(option, given)
  # lerobot looks for a relative path from the working folder.
  homes = [folder / model_name]
  if model_name != ".":
    homes.append(pathlib.Path(model_name))
  for home in homes:
    if (home / file_name).is_file():
      return home / file_name
  problem = f"There is no {homes[0] / file_name}."
  if hub.is_id(model_name):
    try:
      return hub.download(model_name, file_name) / file_name
    except errors.UserError as error:
      problem = str(error)
  raise errors.UserError(
    f"{problem} Pass the backbone's {file_name} as {errors.option(option)}."
  )


def _markers(
  settings: sizes.Settings, tokenizer: prompt.Tokenizer
) -> backbone.Markers:
  if not settings["add_image_special_tokens"]:
    return backbone.Markers()
  around = tokenizer.special_id(prompt.AROUND_IMAGE)
  return backbone.Markers(
    before=(around, tokenizer.special_id(prompt.GLOBAL_IMAGE)),
    after=(around,),
    empty_cameras=settings["empty_cameras"],
  )


def _make_encoder(
  place: places.Place,
  options: options_lib.Options,
  stored: tensors.Tensors,
  config: backbone.Config,
  tokenizer: prompt.Tokenizer,
  origins: dict[str, str],
) -> policy.Encoder:
  layout = stored_lib.backbone_layout(config)
  layout.check(stored, place.address)

  def read() -> tuple[Any, str]:
    # A frozen backbone has SmolVLM2's very weights, and gives other states. CKA
    # would share their results if they had one digest.
    weights, digest = layout.read(stored, options.dtype)
    both = digest + _digest_of_running(config)
    return weights, hashlib.sha256(both.encode()).hexdigest()

  return policy.Encoder(
    config,
    base.Weights(read),
    tokenizer=tokenizer,
    dtype=options.dtype,
    **options.provenance(
      checkpoint=place.address, **origins, tokenizer=tokenizer.file
    ),
  )


def _digest_of_running(config: backbone.Config) -> str:
  """Hashes what decides the backbone's states and is not among its weights."""
  facts = [
    config.is_causal,
    config.vision.heads,
    config.vision.image_size,
    config.language.heads,
    config.language.epsilon,
    float(config.language.rope_base),
    config.markers.before,
    config.markers.empty_cameras,
  ]
  return hashlib.sha256(json.dumps(facts).encode()).hexdigest()
