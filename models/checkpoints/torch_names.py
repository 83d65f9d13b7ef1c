"""How `transformers` and `timm` name the modules that families share."""

import math

import numpy as np

from vlatrace_jax.models import decoder
from vlatrace_jax.models import vit
from vlatrace_jax.models.checkpoints import layout as layout_lib
from vlatrace_jax.models.checkpoints import tensors

_TIMM_BLOCK = {
  "attention_norm": "norm1",
  "mlp_norm": "norm2",
  "out": "attn.proj",
  "up": "mlp.fc1",
  "down": "mlp.fc2",
}
SIGLIP_BLOCK = {
  "attention_norm": "layer_norm1",
  "mlp_norm": "layer_norm2",
  "query": "self_attn.q_proj",
  "key": "self_attn.k_proj",
  "value": "self_attn.v_proj",
  "out": "self_attn.out_proj",
  "up": "mlp.fc1",
  "down": "mlp.fc2",
}


def block(
  layout: layout_lib.Layout, target: str, name: str, layer: int, parts: dict
) -> None:
  """Adds one layer of a `vit.Blocks`, given the names of its parts."""
  for ours, theirs in parts.items():
    add = layout.norm if ours.endswith("norm") else layout.dense
    add(f"{target}/{ours}", f"{name}.{theirs}", layer)


def timm_block(
  layout: layout_lib.Layout, target: str, name: str, layer: int
) -> None:
  """Adds a layer whose queries, keys and values are one matrix."""
  block(layout, target, name, layer, _TIMM_BLOCK)
  fused = [f"{target}/{part}" for part in ("query", "key", "value")]
  layout.fused(fused, f"{name}.attn.qkv", layer)


def timm_vit_config(
  stored: tensors.Tensors, name: str, heads: int
) -> vit.Config:
  """Returns a tower's sizes, up to its second-to-last block."""
  width, _, patch, _ = tensors.shape_of(
    stored, f"{name}.patch_embed.proj.weight", 4
  )
  is_dino = f"{name}.reg_token" in stored
  return vit.Config(
    depth=tensors.count_layers(stored, f"{name}.blocks.") - 1,
    width=width,
    heads=heads,
    mlp_width=tensors.shape_of(stored, f"{name}.blocks.0.mlp.fc1.weight", 2)[0],
    patch=patch,
    grid=math.isqrt(tensors.shape_of(stored, f"{name}.pos_embed", 3)[1]),
    activation="exact_gelu",
    extra_tokens=is_dino
    and 1 + tensors.shape_of(stored, f"{name}.reg_token", 3)[1],
    layer_scale=is_dino,
    final_norm=False,
  )


def timm_vit(
  layout: layout_lib.Layout, target: str, name: str, config: vit.Config
) -> None:
  """Adds a tower. Its last block, final norm and pooling head are unused."""
  layout.convolution(f"{target}/patches", f"{name}.patch_embed.proj")
  layout.add(f"{target}/positions", f"{name}.pos_embed")
  if config.extra_tokens:
    for token, rows in [("cls", slice(1)), ("reg", slice(1, None))]:
      shape = (1, *layout.shape(f"{target}/extra_tokens", (rows,)))
      layout.add(
        f"{target}/extra_tokens", f"{name}.{token}_token", shape, index=(rows,)
      )
  for layer in range(config.depth):
    timm_block(layout, f"{target}/blocks", f"{name}.blocks.{layer}", layer)
    for branch in range(2 * config.layer_scale):
      gamma = f"{name}.blocks.{layer}.ls{branch + 1}.gamma"
      layout.add(f"{target}/blocks/gain", gamma, index=(layer, branch))
  layout.unused.append(rf"{name}\.(blocks\.{config.depth}|norm|attn_pool)\..*")


def siglip_config(stored: tensors.Tensors, name: str, heads: int) -> vit.Config:
  """Returns the sizes of `transformers`' SigLIP."""
  width, _, patch, _ = tensors.shape_of(
    stored, f"{name}.embeddings.patch_embedding.weight", 4
  )
  positions = f"{name}.embeddings.position_embedding.weight"
  mlp = f"{name}.encoder.layers.0.mlp.fc1.weight"
  return vit.Config(
    depth=tensors.count_layers(stored, f"{name}.encoder.layers."),
    width=width,
    heads=heads,
    mlp_width=tensors.shape_of(stored, mlp, 2)[0],
    patch=patch,
    grid=math.isqrt(tensors.shape_of(stored, positions, 2)[0]),
  )


def siglip(
  layout: layout_lib.Layout,
  target: str,
  name: str,
  config: vit.Config,
  *,
  stored_grid: int | None = None,
) -> None:
  """Adds `transformers`' SigLIP.

  Args:
    layout: Gets `target`.
    target: Our `vit.Vit`.
    name: Their module.
    config: Sizes.
    stored_grid: The side of its table of positions, if not `config.grid`. As in
      SmolVLM, each patch then takes the position in which its corner lies.
  """
  side = stored_grid or config.grid
  lines = np.arange(config.grid) * side // config.grid
  layout.convolution(f"{target}/patches", f"{name}.embeddings.patch_embedding")
  layout.add(
    f"{target}/positions",
    f"{name}.embeddings.position_embedding.weight",
    shape=(side**2, config.width),
    convert=lambda table: table.reshape(side, side, -1)[np.ix_(lines, lines)],
  )
  for layer in range(config.depth):
    theirs = f"{name}.encoder.layers.{layer}"
    block(layout, f"{target}/blocks", theirs, layer, SIGLIP_BLOCK)
  layout.norm(f"{target}/norm", f"{name}.post_layernorm")


def decoder_stack(
  layout: layout_lib.Layout,
  target: str,
  name: str,
  config: decoder.Config,
  norm: str,
) -> None:
  """Adds Gemma's or Llama's layers, and the norm after them.

  Args:
    layout: Gets `target` and `target_norm`.
    target: Our `decoder.Blocks`.
    name: Their module that holds `layers` and `norm`.
    config: Sizes.
    norm: `gemma`, `llama` or `adaptive`.
  """
  for layer in range(config.depth):
    decoder_layer(layout, target, f"{name}.layers.{layer}", layer, config, norm)
  decoder_norm(layout, f"{target}_norm", f"{name}.norm", norm)


def decoder_norm(
  layout: layout_lib.Layout, target: str, name: str, norm: str, *layer: int
) -> None:
  """Adds one norm, of a kind that `decoder_stack` takes."""
  if norm == "adaptive":
    layout.dense(f"{target}/modulation", f"{name}.dense", *layer)
    return
  # Like Gemma, and unlike Llama, we store the scale minus one.
  offset = np.float32(norm == "llama")
  layout.add(
    f"{target}/scale",
    f"{name}.weight",
    convert=lambda scale: scale.astype(np.float32) - offset,
    index=layer,
  )


def decoder_layer(
  layout: layout_lib.Layout,
  target: str,
  name: str,
  layer: int,
  config: decoder.Config,
  norm: str,
  *,
  has_own_keys: bool = True,
) -> None:
  """Adds one layer. Without keys of its own, their weights are zero."""
  width, head, mlp = config.width, config.head_width, config.mlp_width

  def by_head(x: np.ndarray) -> np.ndarray:
    return x.reshape(-1, head, width).swapaxes(1, 2)

  def transposed(x: np.ndarray) -> np.ndarray:
    return x.T

  for ours, theirs in [("attention", "input"), ("mlp", "post_attention")]:
    stored = f"{name}.{theirs}_layernorm"
    decoder_norm(layout, f"{target}/{ours}_norm", stored, norm, layer)
  queries, keys = config.heads * head, config.key_heads * head
  for ours, part, module, shape, convert in [
    ("query", (), "self_attn.q", (queries, width), by_head),
    ("key_value", (0,), "self_attn.k", (keys, width), by_head),
    ("key_value", (1,), "self_attn.v", (keys, width), by_head),
    ("out", (), "self_attn.o", (width, queries), transposed),
    ("gate_up", (0,), "mlp.gate", (mlp, width), transposed),
    ("gate_up", (1,), "mlp.up", (mlp, width), transposed),
    ("down", (), "mlp.down", (width, mlp), transposed),
  ]:
    if ours == "key_value" and not has_own_keys:
      layout.zero(f"{target}/{ours}", layer, *part)
      continue
    layout.add(
      f"{target}/{ours}",
      f"{name}.{module}_proj.weight",
      shape=shape,
      convert=convert,
      index=(layer, *part),
    )
