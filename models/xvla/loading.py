"""Puts X-VLA together from lerobot's or its authors' folder, or Florence-2."""

from collections.abc import Mapping
import functools
import pathlib
from typing import Any

from vlatrace_jax import errors
from vlatrace_jax.models import base
from vlatrace_jax.models import options as options_lib
from vlatrace_jax.models.checkpoints import gcs
from vlatrace_jax.models.checkpoints import lerobot
from vlatrace_jax.models.checkpoints import places
from vlatrace_jax.models.checkpoints import tensors
from vlatrace_jax.models.xvla import authors
from vlatrace_jax.models.xvla import network
from vlatrace_jax.models.xvla import policy
from vlatrace_jax.models.xvla import prompt
from vlatrace_jax.models.xvla import stored as stored_lib

# Florence-2 is shown what X-VLA is, so that their states can be compared.
_IMAGE_SIZE, _TEXT_SLOTS = 224, 50
_ACTOR = "transformer."


def open_policy(
  place: places.Place, options: options_lib.Options
) -> policy.Encoder:
  """See `models.load`."""
  options.allow("tokenizer", "replan_steps", "domain_id", "view_count")
  folder = place.folder
  settings = tensors.read_json(folder / "config.json")
  with lerobot.reading(folder):
    if stretches := authors.wrote(settings):
      settings = authors.as_lerobot(folder, settings)
    steps = {k: v["config"] for k, v in lerobot.steps(folder).items()}
    text = steps.get("tokenizer_processor") or {
      "max_length": settings["tokenizer_max_length"],
      "tokenizer_name": settings["tokenizer_name"],
    }
    size, other_side = settings["resize_imgs_with_padding"] or (256, 256)
    tokenizer_file = _find_tokenizer(options, folder, text["tokenizer_name"])
    if options.encode_only:
      lerobot.require(folder, settings, use_peft=False)
      return _florence(
        *(place, options, settings["florence_config"], tokenizer_file),
        *(size, text["max_length"]),
      )
    lerobot.require(
      folder,
      settings,
      action_mode="ee6d",
      use_hetero_proj=False,
      use_peft=False,
    )
    if set(settings["normalization_mapping"].values()) != {"IDENTITY"}:
      raise errors.UserError(
        f"{folder / 'config.json'} normalizes with statistics, and only X-VLA "
        "with IDENTITY for every feature can be run."
      )
    lerobot.require(folder, text, padding="max_length", padding_side="right")
    domains, horizon = settings["num_domains"], settings["chunk_size"]
    domain = options.get(
      "domain_id", steps.get("xvla_add_domain_id", {}).get("domain_id")
    )
    if domain is None:
      raise errors.UserError(
        f"{folder} has no {lerobot.PREPROCESSOR} that names its domain. Pass "
        "--domain_id. The released models have 3 for LIBERO, 2 for CALVIN, 0 "
        "for SimplerEnv and 6 for RoboTwin."
      )
    errors.check_count("domain_id", domain, least=0, most=domains - 1)
    # As lerobot counts them when it loads a config.
    listed = lerobot.check_cameras(folder, settings) + settings["empty_cameras"]
    views = errors.check_count(
      "view_count",
      options.get("view_count", max(settings["num_image_views"] or 0, listed)),
      least=len(network.CAMERAS),
    )
    replan = options.count("replan_steps", settings["n_action_steps"], horizon)
    stored = stored_lib.canonical(
      tensors.in_shards(place.fetch("*.safetensors"))
    )
    config = stored_lib.xvla_config(stored, settings, views)
  tokens = (
    horizon + text["max_length"] + views * config.florence.view_tokens(size)
  )
  if size != other_side or tokens > config.positions:
    raise errors.UserError(
      f"{place.address} cannot take {views} views of {size} by {other_side} "
      "pixels: they must be square, and fit its position table. Lower "
      "--view_count."
    )
  layout = stored_lib.xvla_layout(config, domain, domains)
  layout.check(stored, place.address)
  return policy.Policy(
    config,
    base.Weights(functools.partial(layout.read, stored, options.dtype)),
    horizon=horizon,
    replan_steps=replan,
    stretches=stretches,
    replan_chosen=bool(options.given("replan_steps")),
    domain_id=domain,
    tokenizer=prompt.Tokenizer(
      tokenizer_file, config.florence.vocabulary, text["max_length"]
    ),
    image_size=size,
    **_described(place, options, tokenizer_file),
  )


def open_florence(
  place: places.Place, options: options_lib.Options
) -> policy.Encoder:
  """Opens Florence-2, as Microsoft or `transformers` saves it."""
  options.allow("tokenizer")
  tokenizer_file = _find_tokenizer(options, place.folder, "facebook/bart-large")
  settings = tensors.read_json(place.folder / "config.json")
  return _florence(
    place, options, settings, tokenizer_file, _IMAGE_SIZE, _TEXT_SLOTS
  )


def _florence(
  place: places.Place,
  options: options_lib.Options,
  settings: Mapping[str, Any],
  tokenizer_file: pathlib.Path,
  image_size: int,
  text_slots: int,
) -> policy.Encoder:
  stored = stored_lib.canonical(tensors.in_shards(place.fetch("*.safetensors")))
  if options.encode_only:
    stored = {k: v for k, v in stored.items() if not k.startswith(_ACTOR)}
  config = stored_lib.florence_config(stored, settings)
  layout = stored_lib.florence_layout(config)
  layout.check(stored, place.address)
  return policy.Encoder(
    config,
    base.Weights(functools.partial(layout.read, stored, options.dtype)),
    tokenizer=prompt.Tokenizer(tokenizer_file, config.vocabulary, text_slots),
    image_size=image_size,
    **_described(place, options, tokenizer_file),
  )


def _described(
  place: places.Place, options: options_lib.Options, tokenizer: pathlib.Path
) -> Mapping[str, Any]:
  return {
    "dtype": options.dtype,
    "origins": {"checkpoint": place.address, "tokenizer": str(tokenizer)},
    "published_rates": options.published_rates,
  }


def _find_tokenizer(
  options: options_lib.Options, folder: pathlib.Path, named: str
) -> pathlib.Path:
  if given := options.get("tokenizer"):
    return gcs.local_file("--tokenizer", given)
  for own in (folder / named / prompt.FILE_NAME, folder / prompt.FILE_NAME):
    if own.is_file():
      return own
  try:
    return places.download(named, prompt.FILE_NAME) / prompt.FILE_NAME
  except errors.UserError as error:
    raise errors.UserError(
      f"{error} Or pass its {prompt.FILE_NAME} as --tokenizer."
    ) from None
