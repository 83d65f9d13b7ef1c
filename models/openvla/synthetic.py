"""Random checkpoints in OpenVLA's layout, for tests and benchmarks."""

from collections.abc import Iterable
import dataclasses
import json
import pathlib

from vlatrace_jax.models import decoder
from vlatrace_jax.models import vit
from vlatrace_jax.models.checkpoints import random_shards
from vlatrace_jax.models.openvla import backbone
from vlatrace_jax.models.openvla import network
from vlatrace_jax.models.openvla import prompt
from vlatrace_jax.models.openvla import statistics
from vlatrace_jax.models.openvla import stored

_SIGLIP = vit.Config(
  depth=26,
  width=1152,
  heads=16,
  mlp_width=4304,
  patch=14,
  grid=16,
  activation="exact_gelu",
  final_norm=False,
)
FULL_SIZE = backbone.Config(
  dataclasses.replace(
    _SIGLIP,
    depth=23,
    width=1024,
    mlp_width=4096,
    extra_tokens=5,
    layer_scale=True,
  ),
  _SIGLIP,
  decoder.Config(
    depth=32,
    width=4096,
    heads=32,
    key_heads=32,
    head_width=128,
    mlp_width=11008,
    activation="silu",
  ),
  vocabulary=32_064,
)


def write(
  folder: pathlib.Path,
  vlm: backbone.Config,
  sentences: Iterable[str],
  *,
  unnorm_key: str,
  seed: int = 0,
) -> None:
  """Writes weights, configs, statistics and a tokenizer for `sentences`."""
  # A checkpoint holds one more block in each tower than is run.
  whole = dataclasses.replace(
    vlm,
    dino=dataclasses.replace(vlm.dino, depth=vlm.dino.depth + 1),
    siglip=dataclasses.replace(vlm.siglip, depth=vlm.siglip.depth + 1),
  )
  random_shards.write(
    folder, stored.layout_of(network.Config(whole, 0)).shapes, seed
  )
  scales = zip(vlm.pixel_means, vlm.pixel_deviations, strict=True)
  bounds = {
    "action": {
      "q01": [-0.5] * 7,
      "q99": [0.5] * 7,
      "mask": [True] * 6 + [False],
    },
    "proprio": {"q01": [-1.0] * 8, "q99": [4.0] * 8},
  }
  for name, content in {
    "config.json": {
      "model_type": "openvla",
      "text_config": {
        "num_hidden_layers": vlm.language.depth,
        "num_attention_heads": vlm.language.heads,
      },
    },
    "preprocessor_config.json": {
      "tvf_normalize_params": [
        {"mean": mean, "std": deviation} for mean, deviation in scales
      ]
    },
    statistics.FILE_NAME: {unnorm_key: bounds},
  }.items():
    (folder / name).write_text(json.dumps(content))
  (folder / "tokenizer.model").write_bytes(prompt.fit_tokenizer(sentences, 512))
