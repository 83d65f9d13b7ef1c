"""Maps the PyTorch tensors of π0.5, π0 and PaliGemma onto our network."""

import dataclasses

from flax import nnx

from vlatrace_jax.models import decoder
from vlatrace_jax.models.checkpoints import layout as layout_lib
from vlatrace_jax.models.checkpoints import tensors
from vlatrace_jax.models.checkpoints import torch_names
from vlatrace_jax.models.pi05 import network
from vlatrace_jax.models.pi05 import pi0_network

# lerobot, openpi and the releases of `transformers` nest the parts differently.
_SPELLINGS = (
  (r"^model\.", ""),
  (r"^paligemma_with_expert\.(paligemma\.(model\.)?)?", ""),
  (r"^vision_tower\.(vision_model\.)?", "vision."),
  (r"^language_model\.lm_head\.", "lm_head."),
  (r"^language_model\.(model\.)?", "language."),
  (r"^gemma_expert\.(model\.)?", "expert."),
)
_EMBEDDING, _TIED = "language.embed_tokens.weight", "lm_head.weight"
_STATE_PROJECTION = "state_proj.weight"  # Only π0 has one.
_VISION_HEADS = 16  # Not stored by lerobot or openpi.


def canonical(stored: tensors.Tensors) -> tensors.Tensors:
  """Gives tensors the names that the functions below take."""
  stored = tensors.renamed(stored, _SPELLINGS)
  if _EMBEDDING not in stored and _TIED in stored:
    stored[_EMBEDDING] = stored.pop(_TIED)
  if _STATE_PROJECTION in stored:  # As lerobot's loader renames them.
    stored = tensors.renamed(stored, [(r"^time_mlp_", "action_time_mlp_")])
  return stored


def config_of(
  stored: tensors.Tensors, *, acts: bool, vision_heads: int = _VISION_HEADS
) -> network.Config:
  """Returns the sizes that the shapes imply. Gemma has one key head."""

  def rows(name: str) -> int:
    return tensors.shape_of(stored, f"{name}.weight", 2)[0]

  vocabulary, width = tensors.shape_of(stored, _EMBEDDING, 2)
  head = rows("language.layers.0.self_attn.k_proj")
  language = decoder.Config(
    depth=tensors.count_layers(stored, "language.layers."),
    width=width,
    heads=max(1, rows("language.layers.0.self_attn.q_proj") // head),
    key_heads=1,
    head_width=head,
    mlp_width=rows("language.layers.0.mlp.up_proj"),
  )
  kind = pi0_network.Config if _STATE_PROJECTION in stored else network.Config
  return kind(
    vision=torch_names.siglip_config(stored, "vision", vision_heads),
    language=language,
    expert_width=rows("action_in_proj") if acts else 0,
    expert_mlp_width=rows("expert.layers.0.mlp.up_proj") if acts else 0,
    vocabulary=vocabulary,
    action_width=rows("action_out_proj") if acts else 0,
  )


def layout_of(config: network.Config) -> layout_lib.Layout:
  """Returns the tensors that a checkpoint of these sizes holds."""
  layout = layout_lib.Layout(nnx.eval_shape(lambda: config.build(nnx.Rngs(0))))
  torch_names.siglip(layout, "vision", "vision", config.vision)
  layout.dense("projector", "multi_modal_projector.linear")
  layout.add("embedding", _EMBEDDING)
  torch_names.decoder_stack(
    layout, "language", "language", config.language, "gemma"
  )
  layout.unused.append(r"(expert\.)?lm_head\.weight")
  if config.expert_width:
    expert = dataclasses.replace(
      config.language,
      width=config.expert_width,
      mlp_width=config.expert_mlp_width,
    )
    is_pi0 = isinstance(config, pi0_network.Config)
    norm, time = ("gemma", "action_time") if is_pi0 else ("adaptive", "time")
    torch_names.decoder_stack(layout, "expert", "expert", expert, norm)
    if is_pi0:
      layout.dense("state_projection", "state_proj")
    for end in ("in", "out"):
      layout.dense(f"{time}_{end}", f"{time}_mlp_{end}")
      layout.dense(f"action_{end}", f"action_{end}_proj")
  return layout
