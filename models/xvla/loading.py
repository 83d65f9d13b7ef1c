"""Opens X-VLA from lerobot's or its authors' folder, and Florence-2."""

from collections.abc import Mapping
import functools
import pathlib
from typing import Any

from vlatrace_jax import errors
from vlatrace_jax.models import base
from vlatrace_jax.models import embodiment as embodiment_lib
from vlatrace_jax.models import options as options_lib
from vlatrace_jax.models import reopening
from vlatrace_jax.models.checkpoints import gcs
from vlatrace_jax.models.checkpoints import lerobot
from vlatrace_jax.models.checkpoints import lerobot_processors
from vlatrace_jax.models.checkpoints import lerobot_weights
from vlatrace_jax.models.checkpoints import places
from vlatrace_jax.models.checkpoints import tensors
from vlatrace_jax.models.xvla import auto_policy
from vlatrace_jax.models.xvla import network
from vlatrace_jax.models.xvla import policy
from vlatrace_jax.models.xvla import prompt
from vlatrace_jax.models.xvla import scaling
from vlatrace_jax.models.xvla import stored as stored_lib
from vlatrace_jax.system import hub
from vlatrace_jax.system import limits

# The constants of X-VLA's authors. Florence-2 is given the same inputs, so that
# their states can be compared.
_IMAGE_SIZE, _TEXT_SLOTS, _TOKENIZER = 224, 50, "facebook/bart-large"
_ACTION_TRANSFORMER = "transformer."
_PROPRIO = ("measured", "commanded")
_IMAGENET_STEP = "xvla_imagenet_normalize"
_STEPS = ("xvla_image_to_float", _IMAGENET_STEP, "xvla_add_domain_id")
_POSE_STEPS = (*_STEPS, "xvla_image_scale", "xvla_rotation_6d_to_axis_angle")


def open_policy(
  place: places.Place, options: options_lib.Options
) -> policy.Encoder:
  """See `models.load`. Small files are checked before weights are fetched."""
  folder = place.folder
  settings = tensors.read_json(folder / "config.json")
  from_authors = "type" not in settings and "num_actions" in settings
  with lerobot.reading(folder):
    if from_authors:
      settings = _as_lerobot_config(folder, settings)
    steps = {
      name: step["config"] for name, step in lerobot.steps(folder).items()
    }
    text = steps.get("tokenizer_processor") or {
      "max_length": settings["tokenizer_max_length"],
      "tokenizer_name": settings["tokenizer_name"],
    }
    size, other_side = settings["resize_imgs_with_padding"] or (256, 256)
    tokenizer_file = _find_tokenizer(options, folder, text["tokenizer_name"])
    if options.encode_only:
      return _make_encoder(
        place,
        options,
        settings=settings["florence_config"],
        tokenizer_file=tokenizer_file,
        image_size=size,
        text_slots=text["max_length"],
      )
    lerobot.require(folder, settings, use_hetero_proj=False)
    lerobot.require(folder, text, padding="max_length", padding_side="right")
    if options.fine_tuned is None:
      of_robot = _read_robot(folder, settings, options)
      defaults = _defaults(settings, steps, from_authors=from_authors)
    else:
      fine_tuned = options.fine_tuned_of(policy.Policy)
      of_robot = _robot_of(fine_tuned)
      defaults = {"proprio": "measured", **fine_tuned.description.settings}
    is_auto = "processors" in of_robot
    embodiment = (
      of_robot["processors"].embodiment if is_auto else of_robot["embodiment"]
    )
    settings = {**settings, "action_mode": "auto" if is_auto else "ee6d"}
    domains, horizon = settings["num_domains"], settings["chunk_size"]
    domain = options.get("domain_id", defaults["domain_id"])
    if domain is None:
      raise options_lib.NotFineTunedError(
        f"{folder} has no {lerobot.PREPROCESSOR} that names its domain. Pass "
        f"{errors.option('domain_id')}. The released models have 3 for LIBERO, "
        "2 for CALVIN, 0 for SimplerEnv and 6 for RoboTwin."
      )
    errors.check_count("domain_id", domain, least=0, most=domains - 1)
    views = options.get("view_count", defaults["view_count"])
    limits.check("view_count", views, least=len(embodiment.cameras))
    replan_steps = options.count(
      "replan_steps", defaults["replan_steps"], most=horizon
    )
    proprio = options.get("proprio", defaults["proprio"])
    known = _PROPRIO[:1] if is_auto else _PROPRIO
    if proprio not in known:
      raise errors.unknown(errors.option("proprio"), proprio, known)
    stored, origins = lerobot_weights.find(place, options, stored_lib.canonical)
    config = stored_lib.xvla_config(stored, settings, views)
  image_tokens = views * config.florence.view_tokens(size)
  tokens = horizon + text["max_length"] + image_tokens
  if size != other_side or tokens > config.positions:
    raise errors.UserError(
      f"{place.address} cannot take {views} views of {size} by {other_side} "
      "pixels: they must be square, and fit its position table. Lower "
      f"{errors.option('view_count')}."
    )
  layout = stored_lib.xvla_layout(config, domain, domains)
  layout.check(stored, place.address)
  model = (auto_policy.Policy if is_auto else policy.Policy)(
    config,
    base.Weights(functools.partial(layout.read, stored, options.dtype)),
    horizon=horizon,
    replan_steps=replan_steps,
    stretches=from_authors,
    chosen=options.chosen,
    domain_id=domain,
    proprio=proprio,
    tokenizer=prompt.Tokenizer(
      tokenizer_file, config.florence.vocabulary, text["max_length"]
    ),
    image_size=size,
    dtype=options.dtype,
    **of_robot,
    **options.provenance(
      checkpoint=place.address, **origins, tokenizer=tokenizer_file
    ),
  )
  if not is_auto and options.fine_tuned is None:
    model.reopen_as_before = functools.partial(
      reopening.as_before,
      functools.partial(open_policy, place),
      options,
      model.description.settings,
    )
  if proprio == "commanded" and not options.given("proprio"):
    model.changed_defaults = {"proprio": "measured"}
  return model


def open_florence(
  place: places.Place, options: options_lib.Options
) -> policy.Encoder:
  """Opens Florence-2, as Microsoft or `transformers` saves it."""
  return _make_encoder(
    place,
    options,
    settings=tensors.read_json(place.folder / "config.json"),
    tokenizer_file=_find_tokenizer(options, place.folder, _TOKENIZER),
    image_size=_IMAGE_SIZE,
    text_slots=_TEXT_SLOTS,
  )


def _as_lerobot_config(
  folder: pathlib.Path, settings: Mapping[str, Any]
) -> dict[str, Any]:
  """Adds to the authors' config what their code holds as constants."""
  file = folder / "preprocessor_config.json"
  processor = tensors.read_json(file) if file.exists() else {}
  trained_size = {"height": _IMAGE_SIZE, "width": _IMAGE_SIZE}
  if processor.get("size", trained_size) != trained_size:
    raise errors.UserError(
      f"{file} has the size {processor['size']}, and only X-VLA's own 224 by "
      "224 pixels can be run."
    )
  return {
    **settings,
    "chunk_size": settings["num_actions"],
    "n_action_steps": settings["num_actions"],
    "max_state_dim": network.ACTION_WIDTH,
    "num_denoising_steps": 10,
    "tokenizer_name": _TOKENIZER,
    "tokenizer_max_length": _TEXT_SLOTS,
    "resize_imgs_with_padding": [_IMAGE_SIZE, _IMAGE_SIZE],
    "normalization_mapping": {"ACTION": "IDENTITY"},
    "input_features": {name: {"type": "VISUAL"} for name in network.CAMERAS},
    "num_image_views": 3,
    "empty_cameras": 0,
  }


def _read_robot(
  folder: pathlib.Path,
  settings: Mapping[str, Any],
  options: options_lib.Options,
) -> dict[str, Any]:
  """Returns those of the policy's arguments that describe its robot."""
  steps = lerobot.steps(folder)
  if settings.get("action_mode") == "auto":
    lerobot.require(folder, settings, max_action_dim=network.ACTION_WIDTH)
    scaling.check_present(folder, settings)
    processors = lerobot_processors.read(
      folder, settings, options, own_steps=_STEPS, needs_statistics=False
    )
    centers_images = _IMAGENET_STEP in steps or not steps
    return {"processors": processors, "centers_images": centers_images}
  if (mode := settings.get("action_mode", "ee6d")) != "ee6d":
    raise errors.UserError(
      f"{folder / 'config.json'} sets action_mode to {mode!r}, and only 'ee6d' "
      "and 'auto' can be run."
    )
  lerobot_processors.check_steps(folder, _POSE_STEPS)
  if options.given("gripper") and not options.shared:
    raise errors.UserError(
      f"{errors.option('gripper')} applies only to action_mode=auto. Leave it "
      "out."
    )
  if lerobot_processors.relative_values(folder, settings, network.ACTION_WIDTH):
    raise errors.UserError(
      f"{folder} has relative actions, which can be run only with "
      "action_mode=auto."
    )
  cameras, aliases = lerobot_processors.find_cameras(
    folder, settings, options, is_libero_shaped=True
  )
  return {
    "embodiment": embodiment_lib.Embodiment(cameras, aliases),
    "scalings": scaling.read(folder, settings),
  }


def _robot_of(model: policy.Policy) -> dict[str, Any]:
  """Returns what `_read_robot` returned for a policy."""
  if isinstance(model, auto_policy.Policy):
    return {
      "processors": model.processors,
      "centers_images": model.centers_images,
    }
  return {"embodiment": model.embodiment, "scalings": model.scalings}


def _defaults(
  settings: Mapping[str, Any],
  steps: Mapping[str, Any],
  *,
  from_authors: bool,
) -> dict[str, Any]:
  """Returns the options as the code that wrote a checkpoint would run it."""
  # On loading a config, lerobot adds its empty cameras again to those it lists.
  listed = len(lerobot.image_features(settings)) + settings["empty_cameras"]
  return {
    "domain_id": steps.get("xvla_add_domain_id", {}).get("domain_id"),
    "view_count": max(settings["num_image_views"] or 0, listed),
    "replan_steps": settings["n_action_steps"],
    "proprio": "commanded" if from_authors else "measured",
  }


def _make_encoder(
  place: places.Place,
  options: options_lib.Options,
  *,
  settings: Mapping[str, Any],
  tokenizer_file: pathlib.Path,
  image_size: int,
  text_slots: int,
) -> policy.Encoder:
  stored, _ = lerobot_weights.find(place, options, stored_lib.canonical)
  if options.encode_only:
    stored = {
      name: tensor
      for name, tensor in stored.items()
      if not name.startswith(_ACTION_TRANSFORMER)
    }
  config = stored_lib.florence_config(stored, settings)
  layout = stored_lib.florence_layout(config)
  layout.check(stored, place.address)
  return policy.Encoder(
    config,
    base.Weights(functools.partial(layout.read, stored, options.dtype)),
    tokenizer=prompt.Tokenizer(tokenizer_file, config.vocabulary, text_slots),
    image_size=image_size,
    dtype=options.dtype,
    **options.provenance(checkpoint=place.address, tokenizer=tokenizer_file),
  )


def _find_tokenizer(
  options: options_lib.Options, folder: pathlib.Path, named: str
) -> pathlib.Path:
  """Returns the chosen tokenizer, else the folder's, else the one it names."""
  if given := options.get("tokenizer"):
    return gcs.local_file("tokenizer", given)
  for own in (folder / named / prompt.FILE_NAME, folder / prompt.FILE_NAME):
    if own.is_file():
      return own
  try:
    return hub.download(named, prompt.FILE_NAME) / prompt.FILE_NAME
  except errors.UserError as error:
    raise errors.UserError(
      f"{error} Or pass its {prompt.FILE_NAME} as {errors.option('tokenizer')}."
    ) from None
