"""Random checkpoints in SmolVLA's layout, for tests and benchmarks."""

from collections.abc import Iterable, Sequence
import json
import pathlib
from typing import Any

import numpy as np
from safetensors import numpy as safetensors_numpy
import tokenizers

from vlatrace_jax.models import decoder
from vlatrace_jax.models import vit
from vlatrace_jax.models.checkpoints import lerobot
from vlatrace_jax.models.checkpoints import random_shards
from vlatrace_jax.models.smolvla import backbone
from vlatrace_jax.models.smolvla import loading
from vlatrace_jax.models.smolvla import network
from vlatrace_jax.models.smolvla import prompt
from vlatrace_jax.models.smolvla import sizes
from vlatrace_jax.models.smolvla import stored

FULL_SIZE = network.Config(
  backbone=backbone.Config(
    vision=vit.Config(
      depth=12, width=768, heads=12, mlp_width=3072, patch=16, grid=32
    ),
    stored_grid=32,
    shuffle=4,
    language=decoder.Config(
      depth=16,
      width=960,
      heads=15,
      key_heads=5,
      head_width=64,
      mlp_width=2560,
      activation="silu",
      epsilon=1e-5,
    ),
    vocabulary=49_280,
    state_width=32,
  ),
  expert_width=720,
  expert_mlp_width=2048,
  kinds=(network.Kind.SELF, network.Kind.CROSS) * 8,
  action_width=32,
)
VLM_FOLDER = "vlm"
_STATISTICS = "policy_preprocessor_step_5_normalizer_processor.safetensors"


def write(
  folder: pathlib.Path,
  config: network.Config,
  sentences: Iterable[str],
  *,
  cameras: Sequence[str] = ("image", "image2"),
  state_width: int = 8,
  action_width: int = 7,
  horizon: int = 50,
  seed: int = 0,
) -> None:
  """Writes weights, configs, statistics and a tokenizer for `sentences`.

  Args:
    folder: Where to.
    config: Sizes. Its layers must be of lerobot's usual, alternating kinds.
    sentences: What the tokenizer is fitted to.
    cameras: The robot's, by default LIBERO's.
    state_width: Likewise.
    action_width: Likewise.
    horizon: Actions in a chunk.
    seed: Of the weights.
  """
  shapes = stored.layout_of(config).shapes
  random_shards.write(
    folder, {_lerobot_name(name): shapes[name] for name in shapes}, seed
  )
  size = config.backbone.vision.image_size
  features = {f"observation.images.{name}": "VISUAL" for name in cameras}
  features[lerobot.STATE] = "STATE"
  settings = {
    **sizes.LEROBOT_DEFAULTS,
    "type": "smolvla",
    "input_features": {name: {"type": features[name]} for name in features},
    "vlm_model_name": VLM_FOLDER,
    "num_vlm_layers": config.backbone.language.depth,
    "resize_imgs_with_padding": [size, size],
    "chunk_size": horizon,
    "n_action_steps": min(horizon, 10),
    "num_steps": config.steps,
  }
  _write_json(folder / "config.json", settings)
  _write_processor(folder, state_width, action_width)
  _write_vlm_files(folder / VLM_FOLDER, config.backbone, sentences)


def _lerobot_name(name: str) -> str:
  if name.startswith((stored.VISION, stored.TEXT, stored.CONNECTOR)):
    return f"model.vlm_with_expert.vlm.model.{name}"
  if name.startswith(stored.EXPERT):
    return f"model.vlm_with_expert.{name}"
  return f"model.{name}"


def _write_processor(
  folder: pathlib.Path, state_width: int, action_width: int
) -> None:
  statistics = {
    f"{feature}.{name}": np.full(width, value, np.float32)
    for feature, width in [
      (lerobot.STATE, state_width),
      (lerobot.ACTION, action_width),
    ]
    for name, value in [("mean", 0.1), ("std", 0.5)]
  }
  safetensors_numpy.save_file(statistics, folder / _STATISTICS)
  normalizer = {
    "registry_name": "normalizer_processor",
    "config": {"norm_map": {"STATE": "MEAN_STD", "ACTION": "MEAN_STD"}},
    "state_file": _STATISTICS,
  }
  steps = [{"registry_name": loading.NEWLINE_STEP}, normalizer]
  _write_json(folder / lerobot.PREPROCESSOR, {"steps": steps})


def _write_vlm_files(
  folder: pathlib.Path, config: backbone.Config, sentences: Iterable[str]
) -> None:
  """Writes SmolVLM2's config, and a small tokenizer."""
  folder.mkdir(exist_ok=True)
  settings = {
    "model_type": "smolvlm",
    "vision_config": {"num_attention_heads": config.vision.heads},
    "text_config": {
      "num_hidden_layers": config.language.depth,
      "num_attention_heads": config.language.heads,
      "head_dim": config.language.head_width,
      "rms_norm_eps": config.language.epsilon,
      "rope_theta": 100_000,
    },
  }
  _write_json(folder / "config.json", settings)
  tokenizer = fit_tokenizer(sentences, min(config.vocabulary, 512))
  (folder / prompt.FILE_NAME).write_bytes(tokenizer)


def fit_tokenizer(sentences: Iterable[str], size: int) -> bytes:
  """Returns a small tokenizer's file, with SmolVLM2's conventions."""
  tokenizer = tokenizers.ByteLevelBPETokenizer()
  tokenizer.train_from_iterator(
    iter(sentences),
    vocab_size=size,
    special_tokens=[prompt.AROUND_IMAGE, prompt.GLOBAL_IMAGE],
    show_progress=False,
  )
  return tokenizer.to_str().encode()


def _write_json(file: pathlib.Path, content: Any) -> None:
  file.write_text(json.dumps(content))
