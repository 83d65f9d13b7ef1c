"""The report on a study of a dataset, from its folder alone."""

from collections.abc import Sequence
import functools
import pathlib

import numpy as np
import pandas

from vlatrace_jax import policy
from vlatrace_jax.interventions import labels as labels_lib
from vlatrace_jax.probes.recordings import changes
from vlatrace_jax.probes.recordings import effects as effects_lib
from vlatrace_jax.probes.recordings import figures
from vlatrace_jax.probes.recordings import findings
from vlatrace_jax.probes.recordings import folder as folder_lib
from vlatrace_jax.report import page
from vlatrace_jax.report import wording
from vlatrace_jax.system import host
from vlatrace_jax.system import lists

Effects = effects_lib.Effects

_MEASURES = (
  "Movement is the mean absolute difference from the baseline's chunk of "
  "actions, with the same noise. Error is the mean absolute difference from "
  "the recorded actions. For all joints together, both are in each joint's "
  "standard deviations in the recording. Intervals are over episodes. A change "
  "in error is called clear at 5%, after Holm's correction for all {} "
  "conditions."
)
_LONGEST_OPEN_TABLE = 15


def write_tables(path: pathlib.Path) -> None:
  """Writes a folder's results as CSV files of plain numbers."""
  effects = Effects(folder_lib.Folder(path))
  lists.write(path / "baseline.csv", effects.baseline)
  lists.write(path / "effects.csv", effects.overall)
  lists.write(path / "effects_by_joint.csv", effects.by_joint)
  if len(ranking := _ranking(effects)):
    ranking.insert(0, "rank", np.arange(len(ranking)) + 1)
    lists.write(path / "ranking.csv", ranking)


def content(path: pathlib.Path) -> page.Content:
  """Returns the report on what a folder holds so far."""
  folder = folder_lib.Folder(path)
  if folder_lib.SWAP_ALL not in folder.manifest["conditions"]:
    return page.Content([], [f"The study in {path.name} has only just begun."])
  effects = Effects(folder)
  sections = [
    _baseline(effects),
    _group(
      effects,
      folder_lib.CAMERAS,
      "Which cameras does it use?",
      findings.cameras(effects),
      _saliency(effects),
    ),
    _group(
      effects,
      folder_lib.INSTRUCTION,
      "Does it listen?",
      findings.instruction(effects),
    ),
    _group(
      effects,
      folder_lib.STATE,
      "Does it only follow its own state?",
      findings.state(effects),
    ),
    _group(
      effects,
      folder_lib.PERTURBATIONS,
      "Does it mind noise, blur or other words?",
      findings.perturbations(effects),
    ),
    _knockouts(effects),
    _attention(effects),
    _how_it_was_made(folder),
  ]
  present = [section for section in sections if section is not None]
  of_model = policy.notes_in(folder.manifest["origins"])
  return page.Content(present, [*findings.notes(effects), *of_model])


def _baseline(effects: Effects) -> page.Section:
  rows = [["joint", "error", "error of a constant", "standard deviation"]] + [
    [
      row.joint,
      findings.number(row.error, row.error_low, row.error_high),
      findings.number(row.constant_error),
      findings.number(row.deviation),
    ]
    for row in effects.baseline.itertuples()
  ]
  caption = (
    "The baseline's error. Each joint is in the robot's units, and the first "
    "row in standard deviations."
  )
  return page.Section(
    "How close is it to the recording?",
    [
      _MEASURES.format(len(effects.overall)),
      page.Table("baseline", caption, rows),
      *_tables(effects, folder_lib.REFERENCE),
    ],
    findings=findings.baseline(effects),
  )


def _group(
  effects: Effects,
  group: str,
  title: str,
  sentences: Sequence[str],
  more: Sequence[page.Block] = (),
) -> page.Section | None:
  overall = effects.overall
  if not (overall["group"] == group).any():
    return None
  shown = pandas.concat(
    overall[overall["group"] == name] for name in (group, folder_lib.REFERENCE)
  )
  figure = page.Figure(
    f"effects_{group}",
    "What each change does to the actions. The last rows give the scale.",
    functools.partial(figures.effects, shown),
  )
  blocks = [figure, *_tables(effects, group), *more]
  return page.Section(title, blocks, findings=sentences)


def _tables(effects: Effects, group: str) -> list[page.Block]:
  """Returns a group's effects on all joints together, and on each."""
  overall = effects.overall[effects.overall["group"] == group]
  if group == folder_lib.KNOCKOUTS:
    overall = _ranking(effects)
  rows = [["change", "frames", "movement", "change in error", "clear"]] + [
    [row.title, str(row.frames), *_cells(row), "yes" if row.decided else "no"]
    for row in overall.itertuples()
  ]
  by_joint = [["change", "joint", "movement", "change in error"]]
  by_condition = effects.by_joint.groupby("condition")
  for label, title in overall["title"].iloc[:_LONGEST_OPEN_TABLE].items():
    for row in by_condition.get_group(label).iloc[1:].itertuples():
      by_joint.append([title, row.joint, *_cells(row)])
  caption = "Effects on all joints together, in standard deviations."
  tables: list[page.Block] = [
    page.Table(f"effects_{group}", caption, rows[: 1 + _LONGEST_OPEN_TABLE]),
    page.Table(
      f"joints_{group}",
      "The same for each joint, in the robot's units",
      by_joint,
      folded=True,
    ),
  ]
  if len(overall) > _LONGEST_OPEN_TABLE:
    caption = f"All {len(overall)} conditions"
    tables.append(page.Table(f"all_{group}", caption, rows, folded=True))
  return tables


def _cells(row: pandas.Series) -> list[str]:
  return [
    findings.number(row.moved, row.moved_low, row.moved_high),
    findings.number(
      row.error_change, row.error_change_low, row.error_change_high
    ),
  ]


def _ranking(effects: Effects) -> pandas.DataFrame:
  knockouts = effects.overall[effects.overall["group"] == folder_lib.KNOCKOUTS]
  return knockouts.sort_values("moved", ascending=False, kind="stable")


def _knockouts(effects: Effects) -> page.Section | None:
  ranking = _ranking(effects)
  if ranking.empty:
    return None
  blocks: list[page.Block] = [
    "A knockout stops some tokens from attending to others. gen_no_image hides "
    "the images from the actions, gen_no_text hides the prompt from them, and "
    "prefill keeps the images and the prompt apart. @3w1 limits one to layer 3."
  ]
  on_curves = [
    label
    for label in effects.overall.index
    if (point := labels_lib.curve_point(label)) and "@" not in point.series
  ]
  if on_curves:
    draw = functools.partial(figures.layers, effects.overall.loc[on_curves])
    caption = "How far a knockout in a window of layers moves the actions."
    blocks.append(page.Figure("layers", caption, draw))
  return page.Section(
    "At which layers?",
    [*blocks, *_tables(effects, folder_lib.KNOCKOUTS)],
    findings=findings.layers(effects),
  )


def _saliency(effects: Effects) -> list[page.Block]:
  if not effects.folder.has(folder_lib.OCCLUDER):
    return []
  # [frames, cameras, cells, horizon, joints]
  actions = effects.folder.read(folder_lib.OCCLUDER)["actions"]
  baseline = effects.frames["baseline"][: len(actions), None, None]
  moved = effects.over_joints(np.abs(actions - baseline).mean(axis=-2))
  images, titles = _views(effects)
  edges = [changes.occluder_edges(each[0].shape) for each in images.values()]
  draw = functools.partial(
    figures.overlays, images, moved, edges, titles, "movement"
  )
  caption = (
    "Saliency: how far the actions move when one cell of an image is painted "
    "in the image's mean colour."
  )
  return [page.Figure("saliency", caption, draw)]


def _attention(effects: Effects) -> page.Section | None:
  if not effects.folder.has(folder_lib.ATTENTION):
    return None
  stored = effects.folder.read(folder_lib.ATTENTION)
  images, titles = _views(effects)
  names = [*images, "the instruction"]
  by_layer = np.stack(effects.summarize(stored["shares"])[:3])
  means = effects.summarize(stored["shares"][:, stored["layers"]].mean(axis=1))
  cells = [wording.percent(*share) for share in zip(*means[:3], strict=True)]
  over = (
    f"layers {wording.span(stored['layers'].tolist())} and heads "
    f"{wording.span(stored['heads'].tolist())}"
  )
  draw_overlays = functools.partial(
    figures.overlays,
    images,
    100 * stored["heatmaps"],
    stored["edges"],
    titles,
    "attention to a patch (%)",
  )
  shares = ", ".join(
    f"{mean:.0%} to {name}" for mean, name in zip(means[0], names, strict=True)
  )
  return page.Section(
    "Where does it look?",
    [
      "Attention shows where the actions read, and not what they depend on.",
      page.Table(
        "attention_shares",
        f"The share of the action tokens' attention, over {over}. The rest "
        "goes to the state, the actions and the prompt's other tokens.",
        [["to", "share"], *zip(names, cells, strict=True)],
      ),
      page.Figure(
        "attention_shares",
        "The same at each layer.",
        functools.partial(figures.shares, names, by_layer),
      ),
      page.Figure("attention", f"Attention over {over}.", draw_overlays),
    ],
    findings=[f"The action tokens' attention goes {shares}."],
  )


def _views(effects: Effects) -> tuple[dict[str, np.ndarray], list[str]]:
  """Returns each camera's images of the first few frames, and their titles."""
  stored = effects.folder.read(folder_lib.VIEWS)
  cameras = effects.folder.manifest["settings"]["data_cameras"]
  images = {
    name: stored[f"camera_{number}"] for number, name in enumerate(cameras)
  }
  episodes, steps = effects.frames["episode"], effects.frames["step"]
  rows = range(len(stored["camera_0"]))
  return images, [f"episode {episodes[row]}, step {steps[row]}" for row in rows]


def _how_it_was_made(folder: folder_lib.Folder) -> page.Section:
  manifest = folder.manifest
  facts = {
    **{f"{name} from": origin for name, origin in manifest["origins"].items()},
    **manifest["settings"],
    "packages": host.describe(manifest["versions"]),
  }
  made = page.facts("made", "All of it is in manifest.json.", facts)
  return page.Section("How it was made", [made])
