"""Works out a network's config from its tensors' shapes and its JSON files."""

from collections.abc import Mapping
import dataclasses
import math
import pathlib
from typing import Any

from vlatrace_jax import errors
from vlatrace_jax.models import decoder
from vlatrace_jax.models import vit
from vlatrace_jax.models.checkpoints import tensors
from vlatrace_jax.models.checkpoints import torch_names
from vlatrace_jax.models.smolvla import backbone
from vlatrace_jax.models.smolvla import network
from vlatrace_jax.models.smolvla import stored as stored_lib

Settings = Mapping[str, Any]

# What lerobot takes where a `config.json` says nothing.
LEROBOT_DEFAULTS: Settings = {
  "chunk_size": 50,
  "n_action_steps": 50,
  "resize_imgs_with_padding": (512, 512),
  "empty_cameras": 0,
  "tokenizer_max_length": 48,
  "num_steps": 10,
  "vlm_model_name": "HuggingFaceTB/SmolVLM2-500M-Video-Instruct",
  "add_image_special_tokens": False,
  "attention_mode": "cross_attn",
  "num_expert_layers": -1,
  "num_vlm_layers": 16,
  "self_attn_every_n_layers": 2,
  "min_period": 4e-3,
  "max_period": 4.0,
}
# Fixed in lerobot's code, whatever the backbone's config says.
_LEROBOT_ROPE_BASE = 10_000
# Likewise for `transformers`, which leaves defaults out of a saved config.
_VISION_DEFAULTS = {"num_attention_heads": 16}
_TEXT_DEFAULTS = {
  "num_attention_heads": 32,
  "num_hidden_layers": 32,
  "rms_norm_eps": 1e-6,
  "rope_theta": 10_000,
}


@dataclasses.dataclass(frozen=True)
class BackboneSettings:
  """The `config.json` of SmolVLM2.

  Attributes:
    file: Where it was read from.
    vision: Its `vision_config`.
    text: Its `text_config`.
  """

  file: pathlib.Path
  vision: Settings
  text: Settings

  @classmethod
  def read(cls, file: pathlib.Path) -> "BackboneSettings":
    """Reads it, and refuses an architecture that we would run wrongly."""
    settings = tensors.read_json(file)
    vision, text = settings.get("vision_config"), settings.get("text_config")
    if not (isinstance(vision, dict) and isinstance(text, dict)):
      raise errors.UserError(
        f"{file} lacks a vision_config or a text_config, so it is not the "
        "config of SmolVLM2. Use that of the model's own backbone."
      )
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    for part, name, wanted in [
      (vision, "hidden_act", "gelu_pytorch_tanh"),
      (vision, "layer_norm_eps", 1e-6),
      (text, "model_type", "llama"),
      (text, "hidden_act", "silu"),
      (rope, "rope_type", "default"),
      (rope, "type", "default"),
    ]:
      if part.get(name, wanted) != wanted:
        raise errors.UserError(
          f"{file} sets {name} to {part[name]!r}, and only {wanted!r} can be "
          "run. Use a model with SmolVLM2's architecture."
        )
    return cls(file, _VISION_DEFAULTS | vision, _TEXT_DEFAULTS | text | rope)


def of_smolvlm(
  stored: tensors.Tensors, vlm: BackboneSettings
) -> backbone.Config:
  """Returns the config of SmolVLM2, as `transformers` runs it."""
  heads = vlm.vision["num_attention_heads"]
  vision = torch_names.siglip_config(stored, stored_lib.VISION, heads)
  vocabulary, width = tensors.shape_of(stored, stored_lib.EMBEDDING, 2)
  _, joined = tensors.shape_of(stored, stored_lib.CONNECTOR, 2)
  for part, stored_width in [(vlm.vision, vision.width), (vlm.text, width)]:
    # Heads and epsilon leave no trace in the shapes, so this must be its own.
    if part.get("hidden_size", stored_width) != stored_width:
      raise errors.UserError(
        f"{vlm.file} has a hidden_size of {part['hidden_size']}, and the "
        f"weights of {stored_width}. Use the config of their own backbone."
      )
  heads = vlm.text["num_attention_heads"]
  head_width = vlm.text.get("head_dim") or width // heads
  first = f"{stored_lib.TEXT}.layers.0"
  language = decoder.Config(
    depth=vlm.text["num_hidden_layers"],
    width=width,
    heads=heads,
    key_heads=max(1, _rows(stored, f"{first}.self_attn.k_proj") // head_width),
    head_width=head_width,
    mlp_width=_rows(stored, f"{first}.mlp.up_proj"),
    activation="silu",
    epsilon=vlm.text["rms_norm_eps"],
    rope_base=vlm.text["rope_theta"],
  )
  return backbone.Config(
    vision=vision,
    stored_grid=vision.grid,
    shuffle=max(1, math.isqrt(joined // vision.width)),
    language=language,
    vocabulary=vocabulary,
    is_causal=True,
  )


def of_backbone(
  stored: tensors.Tensors, vlm: BackboneSettings, settings: Settings
) -> backbone.Config:
  """Returns the config of SmolVLM2 as SmolVLA runs it, without the state."""
  plain = of_smolvlm(stored, vlm)
  depth = plain.language.depth
  if settings["num_vlm_layers"] > 0:
    depth = min(depth, settings["num_vlm_layers"])
  return dataclasses.replace(
    plain,
    vision=_resized(plain, settings["resize_imgs_with_padding"]),
    language=dataclasses.replace(
      plain.language, depth=depth, rope_base=_LEROBOT_ROPE_BASE
    ),
    is_causal=False,
  )


def of_smolvla(
  stored: tensors.Tensors, encoder: backbone.Config, settings: Settings
) -> network.Config:
  """Returns the whole config, given what `of_backbone` returned."""
  _, state_width = tensors.shape_of(stored, "state_proj.weight", 2)
  periods = (settings["min_period"], settings["max_period"])
  if not all(0 < period < math.inf for period in periods):
    raise errors.UserError(
      f"The config's min_period and max_period are {periods}, and must be "
      "positive. Restore them from the checkpoint."
    )
  return network.Config(
    backbone=dataclasses.replace(encoder, state_width=state_width),
    expert_width=_rows(stored, "action_in_proj"),
    expert_mlp_width=_rows(stored, f"{stored_lib.EXPERT}.layers.0.mlp.up_proj"),
    kinds=kinds(encoder.language.depth, settings),
    action_width=_rows(stored, "action_out_proj"),
    steps=errors.check_count("The config's num_steps", settings["num_steps"]),
    periods=periods,
  )


def kinds(depth: int, settings: Settings) -> tuple[network.Kind, ...]:
  """Returns what the expert does beside each of the backbone's layers."""
  count = settings["num_expert_layers"]
  if count > 0 and depth % count:
    raise errors.UserError(
      f"The config's num_expert_layers, {count}, does not divide the "
      f"backbone's {depth} layers. Restore it from the checkpoint."
    )
  stride = depth // count if count > 0 else 1
  every = settings["self_attn_every_n_layers"]

  def kind_of(layer: int) -> network.Kind:
    if layer % stride:
      return network.Kind.ABSENT
    is_self = "cross" not in settings["attention_mode"] or (
      every > 0 and layer % every == 0
    )
    return network.Kind.SELF if is_self else network.Kind.CROSS

  return tuple(kind_of(layer) for layer in range(depth))


def _resized(config: backbone.Config, size: Any) -> vit.Config:
  """Returns the tower for images of lerobot's `resize_imgs_with_padding`."""
  width, height = size or (0, 0)
  square = config.vision.patch * config.shuffle
  if width != height or width < square or width % square:
    raise errors.UserError(
      f"The config sets resize_imgs_with_padding to {size}. Only a square "
      f"whose side is a multiple of {square} can be run. Use a checkpoint that "
      "was trained with one."
    )
  return dataclasses.replace(config.vision, grid=width // config.vision.patch)


def _rows(stored: tensors.Tensors, name: str) -> int:
  return tensors.shape_of(stored, f"{name}.weight", 2)[0]
