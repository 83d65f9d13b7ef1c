"""Opens PaliGemma, the C0 of π0.5. It only encodes."""

from vlatrace_jax.models import options as options_lib
from vlatrace_jax.models.checkpoints import gcs
from vlatrace_jax.models.checkpoints import npz_store
from vlatrace_jax.models.checkpoints import places
from vlatrace_jax.models.checkpoints import tensors
from vlatrace_jax.models.pi05 import loading
from vlatrace_jax.models.pi05 import openpi_weights
from vlatrace_jax.models.pi05 import policy
from vlatrace_jax.models.pi05 import torch_weights

_SIGLIP_DEFAULT_HEADS = 12


def open_npz(
  place: places.Place, options: options_lib.Options
) -> policy.Policy:
  """Opens big_vision's file, such as `pt_224.npz`."""
  file = gcs.local_file("checkpoint", place.address)
  weights = openpi_weights.Checkpoint(npz_store.Store(file), acts=False)
  stored = loading.Stored(
    weights.config, weights.read, address=place.address, folder=file.parent
  )
  return loading.make_encoder(stored, options)


def open_transformers(
  place: places.Place, options: options_lib.Options
) -> policy.Policy:
  """Opens PaliGemma as `transformers` saves it."""
  vision = tensors.read_json(place.folder / "config.json").get("vision_config")
  heads = (vision or {}).get("num_attention_heads", _SIGLIP_DEFAULT_HEADS)
  weights = torch_weights.canonical(
    tensors.in_shards(place.fetch("model*.safetensors"))
  )
  config = torch_weights.config_of(weights, acts=False, vision_heads=heads)
  stored = loading.from_torch(
    weights, config, address=place.address, folder=place.folder
  )
  return loading.make_encoder(stored, options)
