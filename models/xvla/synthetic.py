"""Random checkpoints in X-VLA's layout, for tests and benchmarks."""

from collections.abc import Iterable
import dataclasses
import json
import pathlib

import tokenizers

from vlatrace_jax.models import vit
from vlatrace_jax.models.checkpoints import lerobot
from vlatrace_jax.models.checkpoints import random_shards
from vlatrace_jax.models.xvla import davit
from vlatrace_jax.models.xvla import florence
from vlatrace_jax.models.xvla import network
from vlatrace_jax.models.xvla import prompt
from vlatrace_jax.models.xvla import stored


def _stage(width: int, depth: int, heads: int) -> davit.Config:
  """Returns a stage of DaViT that halves the resolution."""
  return davit.Config(
    width=width,
    depth=depth,
    heads=heads,
    groups=heads,
    window=12,
    patch=3,
    stride=2,
    padding=1,
    norm_first=True,
  )


_FIRST_STAGE = dataclasses.replace(
  _stage(width=256, depth=1, heads=8),
  patch=7,
  stride=4,
  padding=3,
  norm_first=False,
)
FULL_SIZE = network.Config(
  florence=florence.Config(
    stages=(
      _FIRST_STAGE,
      _stage(width=512, depth=1, heads=16),
      _stage(width=1024, depth=9, heads=32),
      _stage(width=2048, depth=1, heads=64),
    ),
    encoder=vit.BlocksConfig(
      depth=12,
      width=1024,
      heads=16,
      mlp_width=4096,
      activation="exact_gelu",
      epsilon=davit.EPSILON,
      norm_first=False,
    ),
    vocabulary=51_289,
    positions=4098,
    grid_rows=50,
    frames=100,
  ),
  actor=vit.BlocksConfig(
    depth=24, width=1024, heads=16, mlp_width=4096, epsilon=davit.EPSILON
  ),
  positions=512,
  soft_prompts=32,
  time_width=32,
  state_width=20,
  views=3,
  steps=10,
)
_DOMAINS = 30


def write(
  folder: pathlib.Path,
  config: network.Config,
  sentences: Iterable[str],
  *,
  image_size: int = 224,
  horizon: int = 30,
) -> None:
  """Writes weights, configs and a tokenizer for `sentences`."""
  random_shards.write(folder, stored.xvla_layout(config, 0, _DOMAINS).shapes)
  stages, encoder = config.florence.stages, config.florence.encoder
  cameras = [f"observation.images.{name}" for name in ("image", "image2")]
  settings = {
    "type": "xvla",
    "input_features": {name: {"type": "VISUAL"} for name in cameras},
    "normalization_mapping": {"ACTION": "IDENTITY"},
    "florence_config": {
      "vision_config": {
        "num_heads": [stage.heads for stage in stages],
        "num_groups": [stage.groups for stage in stages],
        "window_size": stages[0].window,
      },
      "text_config": {
        "encoder_layers": encoder.depth,
        "encoder_attention_heads": encoder.heads,
      },
    },
    "chunk_size": horizon,
    "n_action_steps": horizon,
    "tokenizer_name": "facebook/bart-large",
    "tokenizer_max_length": 50,
    "depth": config.actor.depth,
    "num_heads": config.actor.heads,
    "num_domains": _DOMAINS,
    "len_soft_prompts": config.soft_prompts,
    "dim_time": config.time_width,
    "use_proprio": True,
    "max_state_dim": config.state_width,
    "num_denoising_steps": config.steps,
    "resize_imgs_with_padding": [image_size] * 2,
    "num_image_views": config.views,
    "empty_cameras": 0,
  }
  step = {"registry_name": "xvla_add_domain_id", "config": {"domain_id": 3}}
  (folder / "config.json").write_text(json.dumps(settings))
  (folder / lerobot.PREPROCESSOR).write_text(json.dumps({"steps": [step]}))
  size = min(config.florence.vocabulary, 512)
  (folder / prompt.FILE_NAME).write_text(
    fit_tokenizer(sentences, size), "utf-8"
  )


def fit_tokenizer(sentences: Iterable[str], size: int) -> str:
  """Returns the JSON of a small tokenizer with BART's conventions."""
  tokenizer = tokenizers.ByteLevelBPETokenizer()
  tokenizer.train_from_iterator(
    iter(sentences),
    vocab_size=size,
    special_tokens=["<s>", "<pad>", "</s>", "<unk>"],
    show_progress=False,
  )
  return tokenizer.to_str()
