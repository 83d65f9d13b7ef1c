"""Answers a robot owner's questions in sentences. None is about success."""

import collections
import itertools
import math
from typing import Any

from vlatrace_jax.interventions import labels as labels_lib
from vlatrace_jax.probes.recordings import effects as effects_lib
from vlatrace_jax.probes.recordings import folder
from vlatrace_jax.report import wording

_USES, _HARDLY, _IGNORES, _UNCLEAR = (
  "It uses",
  "It hardly uses",
  "It does not use",
  "These frames leave open how much it uses",
)
_FEW_EPISODES = 5


def number(value: float, low: float = math.nan, high: float = math.nan) -> str:
  """Returns a value with its interval, if it has one."""
  interval = "" if math.isnan(low) else f" [{low:.3g}, {high:.3g}]"
  return f"{value:.3g}{interval}"


def baseline(effects: effects_lib.Effects) -> list[str]:
  """Says how well the policy predicts the recording, and gives the scale."""
  row, overall = effects.baseline.iloc[0], effects.overall
  episodes = effects.frames["episode"]
  scale = (
    "Taking all inputs from another episode moves the actions by "
    f"{overall.at[folder.SWAP_ALL, 'moved']:.2f}"
  )
  if folder.OTHER_NOISE in overall.index:
    noise = overall.at[folder.OTHER_NOISE, "moved"]
    scale += f", and drawing other noise by {noise:.2f}"
  return [
    f"On {len(episodes)} frames of {len(set(episodes))} episodes, the policy's "
    f"actions are {row.error:.2f} standard deviations from the recorded ones; "
    f"one constant action would be {row.constant_error:.2f} from them. "
    f"{scale}."
  ]


def cameras(effects: effects_lib.Effects) -> list[str]:
  """Says which cameras the policy uses, the one that matters most first."""
  rows = {
    name: effects.overall.loc[label]
    for name in effects.folder.manifest["settings"]["data_cameras"]
    if (label := folder.SWAP_CAMERA.format(name)) in effects.overall.index
  }
  return [
    f"{_verdict(effects, row)} the camera {name}. Another episode's image "
    f"{_effect(row)}."
    for name, row in sorted(rows.items(), key=lambda item: -item[1].moved)
  ]


def state(effects: effects_lib.Effects) -> list[str]:
  """Says whether the policy only follows its own joint state."""
  if folder.KEEP_STATE not in effects.overall.index:
    return []
  swapped = effects.overall.loc[folder.SWAP_STATE]
  kept = effects.overall.loc[folder.KEEP_STATE]
  sentence = (
    f"{_verdict(effects, swapped)} the robot's state. Another episode's "
    f"{_effect(swapped)}."
  )
  if _verdict(effects, swapped) != _USES:
    return [sentence]
  answer = {
    _USES: "It does not only follow its state",
    _HARDLY: "It follows little but its state",
    _IGNORES: "It follows its state alone",
    _UNCLEAR: "It may follow little but its state",
  }[_verdict(effects, kept)]
  return [f"{sentence} {answer}: changing everything else {_effect(kept)}."]


def instruction(effects: effects_lib.Effects) -> list[str]:
  """Says whether the policy listens."""
  overall = effects.overall
  if folder.SWAP_INSTRUCTION in overall.index:
    row, other = overall.loc[folder.SWAP_INSTRUCTION], "Another task's"
  elif folder.UNRELATED_INSTRUCTION in overall.index:
    row = overall.loc[folder.UNRELATED_INSTRUCTION]
    other = "The dataset has only one, so it may have had no need to. Another"
  else:
    return []
  verdict = _verdict(effects, row)
  if row.condition == folder.UNRELATED_INSTRUCTION and verdict == _USES:
    # Strange words can upset a policy that has never learned to follow any.
    verdict, other = "It reacts to", "The dataset has only one, and another"
  return [f"{verdict} the instruction. {other} {_effect(row)}."]


def perturbations(effects: effects_lib.Effects) -> list[str]:
  """Names the perturbation that moves the actions most."""
  overall = effects.overall[effects.overall["group"] == folder.PERTURBATIONS]
  if overall.empty:
    return []
  strongest = overall.loc[overall["moved"].fillna(0).idxmax()]
  return [
    f"Of {len(overall)} perturbations, {strongest.condition} does most: it "
    f"{_effect(strongest)}."
  ]


def layers(effects: effects_lib.Effects) -> list[str]:
  """Names the strongest knockout, and the layers at which each matters."""
  overall = effects.overall[effects.overall["group"] == folder.KNOCKOUTS]
  if overall.empty:
    return []
  strongest = overall.loc[overall["moved"].fillna(0).idxmax()]
  sentences = [
    f"Of {len(overall)} knockouts, {strongest.condition} does most: it "
    f"{_effect(strongest)}."
  ]
  curves: dict[str, dict] = collections.defaultdict(dict)
  for label, row in overall.iterrows():
    if point := labels_lib.curve_point(str(label)):
      curves[point.series].setdefault(point.width, {})[point.center] = row
  for series, by_width in curves.items():
    if "@" in series:  # Single heads are left to the ranking.
      continue
    width = min(by_width)
    curve = by_width[width]
    peak = max(curve.values(), key=lambda row: row.moved)
    if _verdict(effects, peak) != _USES:
      continue
    most = [
      layer for layer, row in curve.items() if row.moved >= peak.moved / 2
    ]
    where = "layers" if len(most) > 1 else "layer"
    if width > 1:
      where = f"the {width} layers around"
    sentences.append(
      f"{series} matters most at {where} {wording.span(most)}: "
      f"{peak.condition} {_effect(peak)}."
    )
  return sentences


def notes(effects: effects_lib.Effects) -> list[str]:
  """Returns what a reader must know before the findings."""
  found = [
    "These results are open-loop: the policy was shown recorded frames, and "
    "its actions were never carried out. A robot may recover from a large "
    "change, and fail from a small one."
  ]
  baseline_row = effects.baseline.iloc[0]
  if baseline_row.error >= baseline_row.constant_error:
    found.append(
      "The policy predicts the recorded actions no better than a constant "
      "does. It may have been trained on other data, or with other units or "
      "cameras, so changes in its error say little."
    )
  if unread := effects.folder.manifest["dataset"]["unread_cameras"]:
    found.append(f"The policy is never shown {', '.join(unread)}.")
  if still := list(itertools.compress(effects.joints, ~effects.moves)):
    found.append(
      f"Figures for all joints leave out {', '.join(still)}, which hardly "
      "moved in these frames."
    )
  if (episodes := len(set(effects.frames["episode"]))) < _FEW_EPISODES:
    found.append(
      f"The frames are from {episodes} of the dataset's episodes, which is too "
      "few for useful intervals."
    )
  return found


def _verdict(effects: effects_lib.Effects, row: Any) -> str:
  if row.moved == 0:
    return _IGNORES
  is_worse = row.decided and row.error_change > 0
  if is_worse or row.moved_low > effects.small_movement:
    return _USES
  return _HARDLY if row.moved_high < effects.small_movement else _UNCLEAR


def _effect(row: Any) -> str:
  if row.moved == 0:
    return "changes no action"
  moved = number(row.moved, row.moved_low, row.moved_high)
  if not row.decided:
    return f"moves the actions by {moved}, with no clear change in their error"
  direction = "raises" if row.error_change > 0 else "lowers"
  return (
    f"moves the actions by {moved}, and {direction} their error by "
    f"{abs(row.error_change):.3g}"
  )
