"""The places inside a policy that can be read and edited, and `Hooks`.

A site is `STACK.NAME`, such as `prefix.resid_pre`. For one frame, its
activations have these axes:

| Name | Axes | What it is |
|---|---|---|
| `resid_pre` | layers, tokens, width | A block's input |
| `attention` | layers, heads, tokens, keys | The weights, after the softmax |
| `head_out` | layers, tokens, heads, head_width | Before the projection |
| `mlp_hidden` | layers, tokens, mlp_width | After the nonlinearity |
| `mlp_out` | layers, tokens, width | What the MLP adds to the stream |
| `resid_post` | layers, tokens, width | A block's output |

In a family that denoises, the `action` stack has an axis of steps before these.
"""

from collections.abc import Callable, Collection, Iterable
import dataclasses
from typing import Any

import jax

from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import tokens

NAMES = (
  "resid_pre",
  "attention",
  "head_out",
  "mlp_hidden",
  "mlp_out",
  "resid_post",
)
PREFIX = tuple(f"prefix.{name}" for name in NAMES)
ACTION = tuple(f"action.{name}" for name in NAMES)
ALL = PREFIX + ACTION

# Values of `Edit.removes_edges`. Only the first renormalizes the other weights.
BEFORE_SOFTMAX, AFTER_SOFTMAX = "before_softmax", "after_softmax"

_STATIC = {"static": True}


@dataclasses.dataclass(frozen=True)
class Taps:
  """A static request for summaries to record. It never changes actions.

  Attributes:
    hidden: Every token's state before the first layer and after each.
    attention: The action queries' weights, averaged over heads.
    pooled: Sets of roles. `encode` averages the states of each, at the same
      places as `hidden`: `[layers + 1, sets, width]`.
    word_attention: In `encode`, the weights of the prompt's slots, averaged
      over heads: `[layers, text, keys]`.
    heads: Those to average over, if not all.
  """

  hidden: bool = False
  attention: bool = False
  pooled: tuple[frozenset[tokens.Role], ...] = ()
  word_attention: bool = False
  heads: tuple[int, ...] = ()


NO_TAPS = Taps()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Edit:
  """Sets `x` to `keep * x + value` at one site, where selected.

  `keep`, `value` and `where` broadcast against the site's activations for one
  frame. So at `resid_pre`, a `value` of `[width]` steers every token, a whole
  capture patches, and a `where` of `[layers, 1, 1]` chooses layers. They are
  arrays, so edits that differ only in their values share a compiled program.

  Attributes:
    site: One of `ALL`.
    keep: Scales the activation.
    value: Is added to it.
    where: Booleans that select what is edited.
    roles: Booleans indexed by `tokens.Role`, which select tokens as well (in
      `attention`, the queries). None selects all.
    function: A pure function of one layer's activation, which is applied before
      `keep`. Another function compiles another program.
    value_tokens: If `value` has other tokens than the frame, which of them each
      token takes. One whose index is negative is left as it is.
    value_keys: The same for the keys of `attention`.
    from_donor: Whether `value` is yet to be computed, by a donor's pass in the
      same program.
    removes_edges: At `attention`, makes it a knockout of the selected edges,
      which reads only `where` and `roles`. A token still sees itself.
  """

  site: str = dataclasses.field(metadata=_STATIC)
  keep: Any = 1.0
  value: Any = 0.0
  where: Any = True
  roles: Any = None
  function: Callable[[jax.Array], jax.Array] | None = dataclasses.field(
    default=None, metadata=_STATIC
  )
  value_tokens: Any = None
  value_keys: Any = None
  from_donor: bool = dataclasses.field(default=False, metadata=_STATIC)
  removes_edges: str = dataclasses.field(default="", metadata=_STATIC)

  def replace(self, **changes: Any) -> "Edit":
    """Returns a copy with some fields changed."""
    return dataclasses.replace(self, **changes)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Hooks:
  """All that one forward pass changes or records, for one frame.

  It is a pytree. The sites that are edited and captured are its structure, and
  everything else is an array that can differ between the rows of a batch.

  Attributes:
    knockout: Attention edges to remove, by role.
    blocked_tokens: More edges to remove, by token in the order of the policy's
      `roles`: booleans, `[layers, queries, keys]`.
    encoder_blocked_tokens: The same for `knockout.Stack.encoder`.
    edits: Applied in this order, where several are at one site.
    capture: Sites to record under their names, after any edits.
    taps: Summaries to record.
    blocked_by_step: More edges to remove, by role at each denoising step:
      `[steps, layers, heads, query_roles, key_roles]`.
  """

  knockout: knockout_lib.Knockout
  blocked_tokens: Any = None
  encoder_blocked_tokens: Any = None
  edits: tuple[Edit, ...] = ()
  capture: tuple[str, ...] = dataclasses.field(default=(), metadata=_STATIC)
  taps: Taps = dataclasses.field(default=NO_TAPS, metadata=_STATIC)
  blocked_by_step: Any = None

  @property
  def sites(self) -> tuple[str, ...]:
    """The sites that are edited or captured."""
    return (*(edit.site for edit in self.edits), *self.capture)

  def replace(self, **changes: Any) -> "Hooks":
    """Returns a copy with some fields changed."""
    return dataclasses.replace(self, **changes)

  def with_knockout(self, knockout: knockout_lib.Knockout) -> "Hooks":
    """Returns hooks that remove these edges as well."""
    return self.replace(knockout=self.knockout | knockout)

  def with_edit(self, edit: Edit) -> "Hooks":
    """Returns hooks that make this edit as well, after the others."""
    return self.replace(edits=(*self.edits, edit))

  def without_recording(self) -> "Hooks":
    """Returns hooks that change the same, and record nothing."""
    return self.replace(capture=(), taps=NO_TAPS)


def none(stack: knockout_lib.Stack) -> Hooks:
  """Returns the hooks of the baseline."""
  return Hooks(knockout_lib.none(stack))


def is_attention(site: str) -> bool:
  """Returns whether a site holds weights, with heads before its tokens."""
  return site.endswith(".attention")


def has_heads(site: str) -> bool:
  """Returns whether a site has an axis of heads."""
  return site.endswith((".attention", ".head_out"))


def layer_rank(site: str) -> int:
  """Returns how many axes one layer's activation has."""
  return 3 if has_heads(site) else 2


def widths(
  stack: str, *, width: int, head_width: int, mlp_width: int
) -> dict[str, int]:
  """Returns the size of the last axis of a stack's sites, but `attention`."""
  by_name = dict.fromkeys(("resid_pre", "mlp_out", "resid_post"), width)
  by_name |= {"head_out": head_width, "mlp_hidden": mlp_width}
  return {f"{stack}.{name}": size for name, size in by_name.items()}


def check(wanted: Iterable[str], declared: Collection[str]) -> None:
  """Refuses a site that does not exist, or that a policy does not declare."""
  for site in wanted:
    if site not in ALL:
      raise errors.unknown("site", site, ALL)
    if not declared:
      raise errors.UserError(
        f"This policy declares no sites, so {site} cannot be captured or "
        "edited. Only the built-in families have sites, and a wrapper or "
        "subclass of one does not. Use a policy from `models.load`."
      )
    if site not in declared:
      raise errors.UserError(
        f"This policy has no site {site}. Choose from: {', '.join(declared)}."
      )
