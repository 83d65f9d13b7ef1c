"""Maps SmolVLA's and SmolVLM2's PyTorch tensors onto our networks."""

from flax import nnx
import numpy as np

from vlatrace_jax.models.checkpoints import layout as layout_lib
from vlatrace_jax.models.checkpoints import tensors
from vlatrace_jax.models.checkpoints import torch_names
from vlatrace_jax.models.smolvla import backbone
from vlatrace_jax.models.smolvla import network

VISION, TEXT, EXPERT = "vision_model", "text_model", "lm_expert"
CONNECTOR = "connector.modality_projection.proj.weight"
EMBEDDING = f"{TEXT}.embed_tokens.weight"

# lerobot nests the backbone more deeply than `transformers` does.
_SPELLINGS = (
  (r"^model\.(_orig_mod\.)?", ""),  # `torch.compile` adds the second part.
  (r"^vlm_with_expert\.(vlm\.(model\.)?)?", ""),
)
# Before it had processor files, lerobot kept statistics among the weights.
_UNUSED = (r"lm_head\.weight", r"(un)?normalize_(inputs|targets|outputs)\..*")
_ONLY_FOR_ACTING = rf"({EXPERT}|state_proj|action_\w+)\..*"
_PROJECTIONS = {
  "backbone/state_in": "state_proj",
  "action_in": "action_in_proj",
  "time_in": "action_time_mlp_in",
  "time_out": "action_time_mlp_out",
  "action_out": "action_out_proj",
}
_STACKED = ("query", "key_value", "out", "gate_up", "down")


def canonical(stored: tensors.Tensors) -> tensors.Tensors:
  """Gives tensors the names that `sizes` and the layouts take."""
  return tensors.renamed(stored, _SPELLINGS)


def backbone_layout(config: backbone.Config) -> layout_lib.Layout:
  """Returns the tensors of SmolVLM2, or of a SmolVLA that only encodes."""
  layout = layout_lib.Layout(
    nnx.eval_shape(lambda: backbone.Backbone(config, rngs=nnx.Rngs(0)))
  )
  _add_backbone(layout, "", config)
  layout.unused.append(_ONLY_FOR_ACTING)
  return layout


def layout_of(config: network.Config) -> layout_lib.Layout:
  """Returns the tensors that a SmolVLA of these sizes holds."""
  layout = layout_lib.Layout(
    nnx.eval_shape(lambda: network.Network(config, rngs=nnx.Rngs(0)))
  )
  _add_backbone(layout, "backbone/", config.backbone)
  _add_expert(layout, config)
  for target, name in _PROJECTIONS.items():
    layout.dense(target, name)
  return layout


def _add_backbone(
  layout: layout_lib.Layout, within: str, config: backbone.Config
) -> None:
  torch_names.siglip(
    layout,
    f"{within}vision",
    VISION,
    config.vision,
    stored_grid=config.stored_grid,
  )
  _add_matrix(layout, f"{within}connector", CONNECTOR)
  layout.add(f"{within}embedding", EMBEDDING)
  torch_names.decoder_stack(
    layout, f"{within}language", TEXT, config.language, "llama"
  )
  layout.unused += _UNUSED


def _add_expert(layout: layout_lib.Layout, config: network.Config) -> None:
  for layer, kind in enumerate(config.kinds):
    if kind is network.Kind.ABSENT:
      for weight in (*_STACKED, "attention_norm/scale", "mlp_norm/scale"):
        layout.zero(f"expert/{weight}", layer)
      continue
    earlier = config.kinds[:layer]
    name = f"{EXPERT}.layers.{layer - earlier.count(network.Kind.ABSENT)}"
    torch_names.decoder_layer(
      layout,
      target="expert",
      name=name,
      layer=layer,
      config=config.expert,
      norm="llama",
      has_own_keys=kind is network.Kind.SELF,
    )
    if kind is network.Kind.CROSS:
      for part, module in enumerate(("k_proj", "v_proj")):
        stored = f"{name}.self_attn.{module}.weight"
        _add_matrix(layout, "cross", stored, earlier.count(kind), part)
  torch_names.decoder_norm(layout, "expert_norm", f"{EXPERT}.norm", "llama")


def _add_matrix(
  layout: layout_lib.Layout, target: str, name: str, *index: int
) -> None:
  """Adds an `nn.Linear` that has no bias."""
  shape = layout.shape(target, index)[::-1]
  layout.add(target, name, shape=shape, convert=np.transpose, index=index)
