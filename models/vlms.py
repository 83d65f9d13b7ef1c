"""Opens PaliGemma and Prismatic, the C0 of π0.5 and of OpenVLA."""

import functools
import math

import numpy as np
from PIL import Image

from vlatrace_jax import errors
from vlatrace_jax.models import base
from vlatrace_jax.models import options as options_lib
from vlatrace_jax.models.checkpoints import gcs
from vlatrace_jax.models.checkpoints import npz_store
from vlatrace_jax.models.checkpoints import places
from vlatrace_jax.models.checkpoints import tensors
from vlatrace_jax.models.checkpoints import torch_zip
from vlatrace_jax.models.openvla import loading as openvla_loading
from vlatrace_jax.models.openvla import network as openvla_network
from vlatrace_jax.models.openvla import policy as openvla_policy
from vlatrace_jax.models.openvla import prompt as openvla_prompt
from vlatrace_jax.models.openvla import statistics as openvla_statistics
from vlatrace_jax.models.openvla import stored as openvla_stored
from vlatrace_jax.models.pi05 import openpi_weights
from vlatrace_jax.models.pi05 import policy as pi05_policy
from vlatrace_jax.models.pi05 import torch_weights
from vlatrace_jax.system import files

PRISMATIC_WEIGHTS = "checkpoints/latest-checkpoint.pt"

_TOWERS = {
  openvla_stored.DINO: "timm/vit_large_patch14_reg4_dinov2.lvd142m",
  openvla_stored.SIGLIP: "timm/vit_so400m_patch14_siglip_224.webli",
}
_LLAMA_HEAD_WIDTH = 128


def open_paligemma_npz(
  checkpoint: files.PathLike, options: options_lib.Options
) -> pi05_policy.Policy:
  """Opens big_vision's file, such as `pt_224.npz`."""
  options.allow("tokenizer")
  file = gcs.local_file("--checkpoint", checkpoint)
  stored = openpi_weights.Checkpoint(npz_store.Store(file), acts=False)
  return pi05_policy.encoder(
    stored.config, stored.read, file.parent, checkpoint, options
  )


def open_paligemma(
  place: places.Place, options: options_lib.Options
) -> pi05_policy.Policy:
  """Opens PaliGemma as `transformers` saves it."""
  options.allow("tokenizer")
  vision = tensors.read_json(place.folder / "config.json").get("vision_config")
  stored = torch_weights.canonical(
    tensors.in_shards(place.fetch("model*.safetensors"))
  )
  heads = (vision or {}).get("num_attention_heads", 12)  # SigLIP's default.
  config = torch_weights.config_of(stored, acts=False, vision_heads=heads)
  layout = torch_weights.layout_of(config)
  layout.check(stored, place.address)
  read = functools.partial(layout.read, stored)
  return pi05_policy.encoder(config, read, place.folder, place.address, options)


def open_prismatic(
  place: places.Place, options: options_lib.Options
) -> openvla_policy.Policy:
  """Opens a run of `prismatic-vlms` with both towers and Llama 2."""
  options.allow("tokenizer", "center_crop")
  file = openvla_loading.find_tokenizer(options, place.folder)
  stored = openvla_stored.canonical(
    torch_zip.in_file(place.fetch(PRISMATIC_WEIGHTS) / PRISMATIC_WEIGHTS)
  )
  if not any(name.startswith("vision_backbone.") for name in stored):
    stored |= _pretrained_towers()
  llama = "language_model.model"
  _, width = tensors.shape_of(stored, f"{llama}.embed_tokens.weight", 2)
  # Llama 2's own config, whose epsilon the conversion to OpenVLA lost.
  text_config = {
    "num_hidden_layers": tensors.count_layers(stored, f"{llama}.layers."),
    "num_attention_heads": max(1, width // _LLAMA_HEAD_WIDTH),
    "rms_norm_eps": 1e-5,
  }
  vlm = openvla_stored.backbone_config(
    stored, text_config
  ).with_exact_imagenet()
  config = openvla_network.Config(vlm, vlm.vocabulary)
  layout = openvla_stored.layout_of(config)
  layout.check(stored, place.address)
  return openvla_policy.Policy(
    config,
    base.Weights(functools.partial(layout.read, stored, options.dtype)),
    recipe=openvla_policy.Recipe(**options.given("center_crop")),
    tokenizer=openvla_prompt.Tokenizer(file, vlm.vocabulary),
    choices=openvla_statistics.Choices({}, place.address, {}),
    dtype=options.dtype,
    origins={"checkpoint": place.address, "tokenizer": str(file)},
    acts=False,
  )


def _pretrained_towers() -> tensors.Tensors:
  """Returns timm's towers, which a run leaves out if it kept them frozen."""
  found: tensors.Tensors = {}
  for name, hub_id in _TOWERS.items():
    try:
      tower = tensors.in_shards(places.download(hub_id, tensors.SINGLE))
    except errors.UserError as error:
      raise errors.UserError(
        f"The checkpoint relies on timm's vision towers. {error}"
      ) from None
    found |= {f"{name}.{key}": tensor for key, tensor in tower.items()}
  dino, siglip = (f"{name}.pos_embed" for name in _TOWERS)
  patches, old = tensors.shape_of(found, siglip, 3)[1], found[dino]
  found[dino] = tensors.Tensor(
    old.name,
    (1, patches, old.shape[-1]),
    lambda: resample_positions(old.read(), math.isqrt(patches)),
  )
  return found


def resample_positions(table: np.ndarray, grid: int) -> np.ndarray:
  """Resizes `[1, patches, width]` as timm does: bicubic, antialiased."""
  side = math.isqrt(table.shape[1])
  planes = [
    np.asarray(
      Image.fromarray(plane).resize((grid, grid), Image.Resampling.BICUBIC)
    )
    for plane in table[0].T.reshape(-1, side, side).astype(np.float32)
  ]
  return np.stack(planes, axis=-1).reshape(1, grid**2, -1)
