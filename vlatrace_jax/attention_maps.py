"""`draw_attention`: where a policy looks in one frame, as a figure."""

from collections.abc import Mapping, Sequence
import math

import matplotlib
from matplotlib import figure as figure_lib
import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import layouts
from vlatrace_jax import observations
from vlatrace_jax import open_loop
from vlatrace_jax import policy as policy_lib
from vlatrace_jax.interventions import labels
from vlatrace_jax.report import overlays
from vlatrace_jax.report import style
from vlatrace_jax.report import wording
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import captures
from vlatrace_jax.runtime import querying
from vlatrace_jax.runtime import recording

_PANELS_IN_A_ROW = 7
_PANEL_INCHES = 1.55


def draw_attention(
  policy: policy_lib.Policy,
  frame: observations.Frame,
  condition: labels.Spec = "baseline",
  *,
  by: str | None = "layer",
  layers: Sequence[int] | None = None,
  heads: Sequence[int] | None = None,
  word: str | None = None,
  seed: int = 0,
) -> figure_lib.Figure:
  """Runs a policy on one frame, and draws its attention over each image.

  Args:
    policy: From `models.load`.
    frame: One of `frames`, or made with `Frame`.
    condition: As for `run`. The images are shown as it leaves them.
    by: Whether each `layer` or each `head` gets a panel, or None for only one.
    layers: Those to show or average. By default all.
    heads: Likewise.
    word: A word or phrase of the instruction, whose attention in the prefix is
      drawn. By default it is the action tokens', over all denoising steps.
    seed: Decides the noise.

  Returns:
    The figure. Each heatmap is scaled to its own maximum, and its title gives
    the share of all attention that falls on that camera.
  """
  if by not in ("layer", "head", None):
    raise errors.UserError(f'by={by!r} must be "layer", "head" or None.')
  if not isinstance(frame, observations.Frame):
    raise errors.UserError(
      f"frame is a {type(frame).__name__}. Pass one frame, such as frames[0]."
    )
  actor, (query,) = open_loop.prepare(
    policy, [frame], condition, noise=None, seed=seed
  )
  stack = actor.description.stack
  if word is not None:
    stack = stack.encoder or stack
  layers = _choose("layer", layers, stack.depth)
  heads = _choose("head", heads, stack.heads)
  weights, key_roles = _attention(actor, query, word)
  weights = weights[np.ix_(layers, heads)]

  panels = {"mean": weights.mean(axis=(0, 1))}
  if by is not None:
    numbers, other_axis = (layers, 1) if by == "layer" else (heads, 0)
    names = [f"{by} {number}" for number in numbers]
    panels = dict(zip(names, weights.mean(axis=other_axis), strict=True))
  maps = recording.heatmaps(
    actor.description, np.stack([*panels.values()]), key_roles
  )
  title = (
    f"Attention from {repr(word) if word else 'the action tokens'} in layers "
    f"{wording.span(layers)} and heads {wording.span(heads)}, under "
    f"{query.condition.label}\n{query.shown.instruction or 'No instruction'}"
  )
  with matplotlib.rc_context(style.SETTINGS):
    heatmaps = dict(zip(panels, maps, strict=True))
    return _draw(actor.description, query.shown, heatmaps, title)


def _choose(kind: str, chosen: Sequence[int] | None, size: int) -> list[int]:
  if chosen is None:
    return list(range(size))
  numbers = np.ravel(chosen).tolist()
  errors.check_count(f"The number of {kind}s", len(numbers))
  for number in numbers:
    errors.check_count(kind, number, least=0, most=size - 1)
  return sorted(set(numbers))


def _attention(
  actor: acting.Actor, query: querying.Query, word: str | None
) -> tuple[np.ndarray, np.ndarray]:
  """Returns the mean over queries, `[layers, heads, keys]`, and keys' roles."""
  if word is None:
    steps = ["steps"] if actor.description.denoising_steps else []
    capture = captures.Capture(
      "action.attention", roles="action", mean=[*steps, "tokens"]
    )
  else:
    spoken = layouts.words_in(query.shown.instruction or "")
    if not layouts.find_phrase(word, spoken):
      raise errors.unknown("word", word, dict.fromkeys(spoken))
    capture = captures.Capture("prefix.attention", roles="instruction")
  (weights,) = open_loop.answer(actor, [query], [capture]).activations[
    capture.site
  ]
  inputs = actor.inputs(query.shown)
  if word is not None:
    words = actor.layout.words(inputs)
    chosen = words.tokens[layouts.find_phrase(word, words.texts)].any(axis=0)
    weights = weights[:, :, chosen].mean(axis=2)
  return weights, actor.layout(inputs).keys_at(capture.site)


def _draw(
  description: policy_lib.Description,
  frame: observations.Frame,
  heatmaps: Mapping[str, np.ndarray],
  title: str,
) -> figure_lib.Figure:
  """Draws each camera's image, then its heatmaps of `[cameras, patches]`."""
  assert description.patches is not None
  # X-VLA's prompt sees the main camera only.
  cameras = description.cameras[: len(next(iter(heatmaps.values())))]
  columns = min(_PANELS_IN_A_ROW, len(heatmaps) + 1)
  rows = math.ceil((len(heatmaps) + 1) / columns)
  figure, grid = style.panels(
    rows * len(cameras),
    columns,
    width=_PANEL_INCHES,
    height=_PANEL_INCHES + 0.15,
  )
  for axes in grid.flat:
    axes.set_axis_off()
  for index, camera in enumerate(cameras):
    image = frame.renamed(description.camera_aliases).image(camera)
    edges = np.array(description.patches.edges(image.shape, camera))
    first, *others = grid[index * rows : (index + 1) * rows].flat
    first.imshow(image, interpolation="nearest")
    first.set_title(camera)
    for axes, (name, maps) in zip(others, heatmaps.items(), strict=False):
      heat = maps[index] / (maps[index].max() or 1)
      axes.imshow(overlays.overlay(image, heat, edges), interpolation="nearest")
      axes.set_title(f"{name}: {maps[index].sum():.1%}")
  figure.suptitle(title, wrap=True)
  figure.supxlabel(
    "A percentage is the camera's share of all attention. Each heatmap is "
    "scaled to its own maximum.",
    fontsize="small",
    wrap=True,
  )
  return figure
