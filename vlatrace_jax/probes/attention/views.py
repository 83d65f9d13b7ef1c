"""Overlays of attention on the episodes that were kept for viewing."""

from collections.abc import Mapping
import functools
import math
import pathlib

from matplotlib import colors
from matplotlib import figure as figure_lib
import numpy as np
from PIL import Image
from PIL import ImageDraw

from vlatrace_jax import localization
from vlatrace_jax import patches
from vlatrace_jax import tokens
from vlatrace_jax.report import overlays
from vlatrace_jax.report import page
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.report import style
from vlatrace_jax.runtime import recording
from vlatrace_jax.storage import artifacts
from vlatrace_jax.storage import store
from vlatrace_jax.storage import videos

View = Mapping[str, np.ndarray]
Views = Mapping[str, View]  # By checkpoint, the earlier first.

_STILLS = 6
_WORDS_PER_ROW = 6
_VIDEO_SIDE = 256
_FRAMES_PER_SECOND = 4


def sections(stages: Mapping[str, run_lib.Run]) -> list[page.Section]:
  """Returns the section, if there are views, and writes their videos.

  Args:
    stages: Each checkpoint's run by its name, the earlier first.
  """
  run = [*stages.values()][-1]
  settings = run.manifest.attention
  if not settings:
    return []
  blocks: list[page.Block] = []
  for key in sorted(run.record.entries):
    if _file(run, key).exists():
      views = {}
      for name, stage in stages.items():
        if key in stage.record.entries and (file := _file(stage, key)).exists():
          outcome = stage.record.entries[key].outcome
          views[f"{name}: {outcome}"] = artifacts.read_arrays(file)
      blocks += _blocks(run, key, views)
  section = page.Section(
    "Attention in one episode", blocks, stage=page.BEHAVIOUR
  )
  return [section] if blocks else []


def _blocks(run: run_lib.Run, key: store.Key, views: Views) -> list[page.Block]:
  settings = run.manifest.attention
  camera = settings["cameras"].index(settings["camera"])
  rule = patches.RULES.index(settings["patch_rule"])
  labels = {digest: label for label, digest in run.manifest.conditions.items()}
  label = labels[key.condition_digest]
  name = videos.stem(label, key.suite, key.task, key.trial)
  instruction = run.task(key.suite, key.task)["instruction"]
  video = _write_video(
    run.report_dir, f"{run.prefix}attention_{name}", views, camera
  )
  return [
    f"{key.suite} task {key.task}, trial {key.trial}, under {label}: "
    f"{instruction}. Each checkpoint runs its own episode, and each heatmap is "
    "scaled to its own maximum.",
    page.Figure(
      f"overlay_{name}",
      "Where the action tokens look in the image, over time. Brighter is more.",
      functools.partial(_draw_over_time, views, camera),
    ),
    page.Figure(
      f"iou_{name}",
      "How IoU90 is found, halfway through the episode.",
      functools.partial(_draw_iou, views, camera, rule=rule),
    ),
    page.Figure(
      f"words_{name}",
      "Where each word of the instruction looks in the image, at the start.",
      functools.partial(_draw_from_words, views, camera),
    ),
    page.Figure(
      f"text_{name}",
      "Which words the action tokens look at, over time.",
      functools.partial(_draw_on_words, views),
    ),
    page.Videos({"Attention over the whole episode": video}),
  ]


def _file(run: run_lib.Run, key: store.Key) -> pathlib.Path:
  settings = run.manifest.attention
  return artifacts.attention_file(run.record.folder, settings, key, "view")


def _overlay(
  view: View, frame: int, camera: int, heatmap: np.ndarray | None = None
) -> np.ndarray:
  heatmap = view["heatmaps"][frame, camera] if heatmap is None else heatmap
  heat = heatmap / (heatmap.max() or 1)
  return overlays.overlay(
    view["images"][frame, camera], heat, view["edges"][camera]
  )


def _image_grid(
  rows: int, columns: int
) -> tuple[figure_lib.Figure, np.ndarray]:
  side = min(1.55, (style.MOST_INCHES - 0.8) / columns)
  figure, grid = style.panels(rows, columns, width=side, height=side + 0.05)
  for axes in grid.flat:
    axes.set(xticks=[], yticks=[], frame_on=False)
  return figure, grid


def _draw_over_time(views: Views, camera: int) -> figure_lib.Figure:
  figure, grid = _image_grid(len(views), _STILLS)
  for line, (name, view) in zip(grid, views.items(), strict=True):
    frames = np.linspace(0, len(view["steps"]) - 1, _STILLS).round().astype(int)
    for axes, frame in zip(line, np.unique(frames), strict=False):
      axes.imshow(_overlay(view, frame, camera), interpolation="nearest")
      axes.set_title(f"step {view['steps'][frame]}")
    line[0].set_ylabel(name.replace(": ", "\n"))
  return figure


def _draw_iou(views: Views, camera: int, *, rule: int) -> figure_lib.Figure:
  view = [*views.values()][-1]
  frame = len(view["steps"]) // 2
  heatmap = view["heatmaps"][frame, camera]
  image = view["images"][frame, camera]
  region = recording.REGIONS.index("robot+object")
  mask = view["regions"][frame, camera, rule, region]
  high = np.asarray(localization.top(heatmap)) & heatmap.any()
  figure, ((first, *others),) = _image_grid(1, 4)
  first.imshow(_overlay(view, frame, camera), interpolation="nearest")
  first.set_title("heatmap")
  shown = {
    f"top tenth: {high.sum()} patches": high,
    f"robot and objects: {mask.sum()}": mask,
    f"both {(high & mask).sum()} / either {(high | mask).sum()}": high & mask,
  }
  veil = colors.ListedColormap([(0, 0, 0, 0.75), (0, 0, 0, 0)])
  for axes, (title, chosen) in zip(others, shown.items(), strict=True):
    axes.imshow(image, interpolation="nearest")
    pixels = overlays.spread(chosen, view["edges"][camera], image.shape)
    axes.imshow(np.nan_to_num(pixels), veil, vmin=0, vmax=1)
    axes.set_title(title)
  return figure


def _draw_from_words(views: Views, camera: int) -> figure_lib.Figure:
  words = {
    name: np.flatnonzero(view["word_roles"] == tokens.Role.INSTRUCTION)
    for name, view in views.items()
  }
  lines = max(1, math.ceil(max(map(len, words.values())) / _WORDS_PER_ROW))
  figure, grid = _image_grid(lines * len(views), _WORDS_PER_ROW)
  for number, (name, view) in enumerate(views.items()):
    rows = grid[number :: len(views)]
    # X-VLA's prompt sees the main camera only.
    seen = min(camera, view["from_words"].shape[1] - 1)
    for axes, word in zip(rows.flat, words[name], strict=False):
      image = _overlay(view, 0, seen, view["from_words"][word, seen])
      axes.imshow(image, interpolation="nearest")
      axes.set_title(view["words"][word])
    for axes in rows[:, 0]:
      axes.set_ylabel(name.rpartition(": ")[0])
  return figure


def _draw_on_words(views: Views) -> figure_lib.Figure:
  figure, grid = style.panels(len(views), 1, width=8.0, height=2.0)
  most = max(view["on_words"].max(initial=1e-9) for view in views.values())
  for (axes,), (name, view) in zip(grid, views.items(), strict=True):
    axes.set(title=name, ylabel="step")
    axes.locator_params("y", integer=True)
    if len(view["words"]):
      extent = (-0.5, len(view["words"]) - 0.5, view["steps"][-1] + 1, 0)
      shown = axes.imshow(
        view["on_words"], vmin=0, vmax=most, aspect="auto", extent=extent
      )
      axes.set_xticks(range(len(view["words"])), view["words"], rotation=60)
      figure.colorbar(shown, ax=axes, label="attention")
  return figure


def _write_video(
  folder: pathlib.Path, name: str, views: Views, camera: int
) -> pathlib.Path:
  video = videos.Video(folder, name, _FRAMES_PER_SECOND)
  try:
    steps = np.concatenate([view["steps"] for view in views.values()])
    for step in np.unique(steps):
      row = []
      for title, view in views.items():
        frame = int(np.searchsorted(view["steps"], step, side="right")) - 1
        image = Image.fromarray(_overlay(view, frame, camera))
        image = image.resize(
          (_VIDEO_SIDE, _VIDEO_SIDE), Image.Resampling.NEAREST
        )
        ImageDraw.Draw(image).text(
          (4, 2), f"{title}, step {view['steps'][frame]}"
        )
        row.append(np.asarray(image))
      video(np.stack(row))
    video.publish("overlay")
  finally:
    video.discard()
  return folder / videos.FOLDER / f"{name}.overlay.mp4"
