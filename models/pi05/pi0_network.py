"""π0's network: π0.5's, with a state token and another way to embed time.

The state is the first token of the action expert. It attends to the prefix and
itself, and the actions attend to it. The expert's norms are plain.
"""

import dataclasses
from typing import Any, ClassVar

from flax import nnx
import jax
import jax.numpy as jnp

from vlatrace_jax import tokens
from vlatrace_jax.models import decoder
from vlatrace_jax.models import layers
from vlatrace_jax.models.pi05 import network


@dataclasses.dataclass(frozen=True)
class Config(network.Config):
  """Sizes. The state is padded to `action_width`."""

  family: ClassVar[str] = "pi0"
  state_roles: ClassVar[tuple[tokens.Role, ...]] = (tokens.Role.PROPRIO,)

  def build(self, rngs: nnx.Rngs) -> "Network":
    """Returns a network of these sizes."""
    return Network(self, rngs=rngs)


class Network(network.Network):
  """The weights, and the forward pass for one example."""

  def _add_expert(self, blocks: decoder.Config, rngs: nnx.Rngs) -> None:
    width, values = blocks.width, self.config.action_width
    self.expert = decoder.Blocks(blocks, adaptive=False, rngs=rngs)
    self.expert_norm = decoder.Norm(width)
    self.state_projection = layers.Dense((values,), (width,), rngs=rngs)
    self.action_time_in = layers.Dense((2 * width,), (width,), rngs=rngs)
    self.action_time_out = layers.Dense((width,), (width,), rngs=rngs)

  def moment(self, time: jax.Array) -> network.Moment:
    """Computes what depends on the flow's time alone."""
    return network.Moment(time, self._waves(time), modulations=(None, None))

  def _embed_suffix(
    self, context: network.Context, actions: jax.Array, moment: network.Moment
  ) -> jax.Array:
    embedded = self.action_in(actions)
    waves = jnp.broadcast_to(moment.conditioning, embedded.shape)
    joined = self.action_time_in(jnp.concat([embedded, waves], axis=1))
    return jnp.concat(
      [
        self.state_projection(context.state)[None],
        self.action_time_out(jax.nn.silu(joined)),
      ]
    )

  def _final_modulation(self, moment: network.Moment) -> Any:
    return None
