"""Opens Prismatic, the C0 of OpenVLA. It only encodes."""

import functools
import math

import numpy as np
from PIL import Image

from vlatrace_jax import errors
from vlatrace_jax.models import base
from vlatrace_jax.models import options as options_lib
from vlatrace_jax.models.checkpoints import places
from vlatrace_jax.models.checkpoints import tensors
from vlatrace_jax.models.checkpoints import torch_zip
from vlatrace_jax.models.openvla import loading
from vlatrace_jax.models.openvla import network
from vlatrace_jax.models.openvla import policy
from vlatrace_jax.models.openvla import prompt
from vlatrace_jax.models.openvla import statistics
from vlatrace_jax.models.openvla import stored as stored_lib
from vlatrace_jax.system import hub

WEIGHTS = "checkpoints/latest-checkpoint.pt"

_TOWERS = {
  stored_lib.DINO: "timm/vit_large_patch14_reg4_dinov2.lvd142m",
  stored_lib.SIGLIP: "timm/vit_so400m_patch14_siglip_224.webli",
}
_LLAMA_HEAD_WIDTH = 128


def open_encoder(
  place: places.Place, options: options_lib.Options
) -> policy.Policy:
  """Opens a run of `prismatic-vlms` with both towers and Llama 2."""
  settings = tensors.read_json(place.folder / "config.json")["model"]
  tokenizer_file = loading.find_tokenizer(
    options, [place.folder], settings["llm_backbone_id"]
  )
  stored = stored_lib.canonical(
    torch_zip.in_file(place.fetch(WEIGHTS) / WEIGHTS)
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
  vlm = stored_lib.backbone_config(stored, text_config).with_exact_imagenet()
  config = network.Config(vlm, vlm.vocabulary)
  layout = stored_lib.layout_of(config)
  layout.check(stored, place.address)
  return policy.Policy(
    config,
    base.Weights(functools.partial(layout.read, stored, options.dtype)),
    recipe=policy.Recipe(**options.given("center_crop")),
    tokenizer=prompt.Tokenizer(tokenizer_file, vlm.vocabulary),
    datasets=statistics.PerDataset({}, origin=place.address, widths={}),
    dtype=options.dtype,
    acts=False,
    **options.provenance(checkpoint=place.address, tokenizer=tokenizer_file),
  )


def _pretrained_towers() -> tensors.Tensors:
  """Returns timm's towers, which a run leaves out if it kept them frozen."""
  found: tensors.Tensors = {}
  for name, hub_id in _TOWERS.items():
    try:
      tower = tensors.in_shards(hub.download(hub_id, tensors.SINGLE))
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
