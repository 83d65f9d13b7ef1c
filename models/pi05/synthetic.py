"""Random checkpoints in openpi's layout, for tests and benchmarks."""

from collections.abc import Iterable
import json
import pathlib

import numpy as np
import tensorstore

from vlatrace_jax.models import decoder
from vlatrace_jax.models import vit
from vlatrace_jax.models.checkpoints import orbax_store
from vlatrace_jax.models.pi05 import network
from vlatrace_jax.models.pi05 import openpi_weights
from vlatrace_jax.models.pi05 import prompt
from vlatrace_jax.models.pi05 import statistics

SMALL = network.Config(
  vit.Config(depth=3, width=40, heads=4, mlp_width=88, patch=14, grid=16),
  decoder.Config(
    depth=4, width=48, heads=4, key_heads=1, head_width=16, mlp_width=112
  ),
  expert_width=32,
  expert_mlp_width=72,
  vocabulary=640,
  action_width=32,
)


def write(
  step: pathlib.Path,
  config: network.Config,
  sentences: Iterable[str],
  seed: int = 0,
) -> None:
  """Writes float32 weights, statistics and a tokenizer fitted to `sentences`.

  Orbax would need all weights in memory twice, so they go to TensorStore one at
  a time. Each is a single chunk, the layout that takes most memory to read.

  Args:
    step: The new step folder.
    config: Sizes.
    sentences: What the tokenizer should be good at.
    seed: Decides the weights.
  """
  rng, params, leaves = np.random.default_rng(seed), step / "params", {}
  for name, shape in openpi_weights.stored_shapes(config).items():
    array = rng.standard_normal(shape, np.float32)
    array *= config.language.width**-0.5
    if "/img/" in name and name.endswith("scale"):
      array += 1
    path = ("params", *name.split("/"), "value")
    spec = {
      "driver": "zarr",
      "kvstore": {
        "driver": "ocdbt",
        "base": {"driver": "file", "path": f"{params}/"},
      },
      "path": ".".join(path),
      "metadata": {"chunks": shape, "compressor": {"id": "zstd", "level": 1}},
    }
    stored = tensorstore.open(spec, create=True, dtype="float32", shape=shape)
    stored.result().write(
      array, can_reference_source_data_indefinitely=True
    ).result()
    del array
    leaves[str(path)] = {
      "key_metadata": [{"key": key, "key_type": 2} for key in path],
      "value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False},
    }
  index = {
    "tree_metadata": leaves,
    "use_zarr3": False,
    "store_array_data_equal_to_fill_value": True,
  }
  (params / orbax_store.METADATA).write_text(json.dumps(index))

  assets = step / "assets/physical-intelligence/libero"
  assets.mkdir(parents=True)
  bounds = {
    "state": {"q01": [-1.0] * 8, "q99": [4.0] * 8},
    "actions": {"q01": [-0.5] * 6 + [-1.0], "q99": [0.5] * 6 + [1.0]},
  }
  if config.family == "pi0":
    bounds["state"] |= {"mean": [1.5] * 8, "std": [1.2] * 8}
    bounds["actions"] |= {"mean": [0.0] * 7, "std": [0.2] * 6 + [1.0]}
  (assets / statistics.FILE_NAME).write_text(json.dumps({"norm_stats": bounds}))
  size = min(config.vocabulary, SMALL.vocabulary)
  (step / "tokenizer.model").write_bytes(prompt.fit_tokenizer(sentences, size))
