"""Writes one HTML file that needs nothing else, and its parts as files."""

import base64
from collections.abc import Callable, Mapping, Sequence
import dataclasses
import io
import pathlib
from typing import Any, NamedTuple

import jinja2
import matplotlib
from matplotlib import axes as axes_lib
from matplotlib import figure as figure_lib
import numpy as np
import pandas
from PIL import Image

from vlatrace_jax.report import latex
from vlatrace_jax.report import style
from vlatrace_jax.system import files
from vlatrace_jax.system import lists
from vlatrace_jax.system import names

NAME = "report.html"
FIGURES, TABLES = "figures", "tables"
# The stages of the paper's evidence chain, for `Section.stage`.
REPRESENTATIONS = "Stage 1: representations"
PATHWAYS = "Stage 2: causal pathways"
BEHAVIOUR = "Stage 3: behaviour"

_TEMPLATE = pathlib.Path(__file__).with_name("page.html")
_DPI = 130
_STRIP_HEIGHT = 128


@dataclasses.dataclass(frozen=True)
class Figure:
  """A figure.

  Attributes:
    name: Of its files.
    caption: What it shows.
    draw: Draws it.
    svg: A further file to write it to, in the report's folder.
  """

  name: str
  caption: str
  draw: Callable[[], figure_lib.Figure]
  svg: str = ""


@dataclasses.dataclass(frozen=True)
class Table:
  """A table for people.

  Attributes:
    name: Of its files.
    caption: What it shows.
    rows: Texts, under a row of headings.
    folded: Whether the page hides it until it is asked for.
    anchors: The `Panel` that a cell leads to, by its row and column.
  """

  name: str
  caption: str
  rows: Sequence[Sequence[str]]
  folded: bool = False
  anchors: Mapping[tuple[int, int], str] = dataclasses.field(
    default_factory=dict
  )


@dataclasses.dataclass(frozen=True)
class Links:
  """Files beside the page, as paths from its folder by their titles."""

  paths: Mapping[str, str]


class Strip(NamedTuple):
  """Frames of an episode side by side, as `strip` encodes them, or none."""

  caption: str
  jpeg: str


class Panel(NamedTuple):
  """What opens when a reader follows a point or a cell."""

  anchor: str
  title: str
  paragraphs: Sequence[str]
  strips: Sequence[Strip]


Block = str | Figure | Table | Links


@dataclasses.dataclass(frozen=True)
class Section:
  """A heading, and paragraphs, figures and tables under it.

  Attributes:
    title: The heading.
    blocks: Its content.
    findings: What it adds to the top of the page.
    panels: What its points and cells lead to.
    stage: A heading that it shares with its neighbours.
  """

  title: str
  blocks: Sequence[Block]
  findings: Sequence[str] = ()
  panels: Sequence[Panel] = ()
  stage: str = ""


class Content(NamedTuple):
  """A page, or one folder's part of it.

  Attributes:
    sections: Its body.
    notes: What a reader must know first.
  """

  sections: Sequence[Section]
  notes: Sequence[str] = ()

  @property
  def findings(self) -> list[str]:
    """The sentences that open the page."""
    return [text for section in self.sections for text in section.findings]

  @property
  def blocks(self) -> list[Block]:
    """Those of all its sections."""
    return [block for section in self.sections for block in section.blocks]

  @property
  def tables(self) -> dict[str, Table]:
    """Its tables, by name."""
    return {
      block.name: block for block in self.blocks if isinstance(block, Table)
    }


class _Drawn(NamedTuple):
  png: str
  width: int
  points: list[tuple[str, str, float, float]]  # Anchor, title, left and top.


def link(
  axes: axes_lib.Axes, x: float, y: float, anchor: str, title: str
) -> None:
  """Makes a point of a figure lead to a `Panel`."""
  axes.text(x, y, title, url=anchor, visible=False, in_layout=False)


def strip(frames: Sequence[np.ndarray]) -> str:
  """Encodes frames side by side, small enough for a page to hold hundreds."""
  if not len(frames):
    return ""
  image, file = Image.fromarray(np.concatenate(frames, axis=1)), io.BytesIO()
  image.thumbnail((image.width, _STRIP_HEIGHT))
  image.save(file, "JPEG", quality=85)
  return base64.b64encode(file.getvalue()).decode()


def publish(
  folder: pathlib.Path, title: str, content: Content
) -> list[pathlib.Path]:
  """Replaces a folder's report, and returns its figures' and tables' files."""
  written: list[pathlib.Path] = []
  drawn = {}
  for block in content.blocks:
    if isinstance(block, Figure):
      drawn[block.name] = _save_figure(folder, block, written)
    elif isinstance(block, Table):
      _save_table(folder / TABLES, block, written)
  panels = {
    panel.anchor: panel
    for section in content.sections
    for panel in section.panels
  }
  # The baseline's frames are in many panels, and in the file once.
  strips = dict.fromkeys(
    frames.jpeg for panel in panels.values() for frames in panel.strips
  )
  template = jinja2.Environment(
    autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
  ).from_string(_TEMPLATE.read_text(encoding="utf-8"))
  text = template.render(
    title=title,
    findings=content.findings,
    notes=content.notes,
    sections=content.sections,
    drawn=drawn,
    panels=panels.values(),
    strips={jpeg: number for number, jpeg in enumerate(filter(None, strips))},
  )
  files.write_text(folder / NAME, text)
  return written


def facts(name: str, caption: str, values: Mapping[str, Any]) -> Table:
  """Lays out how something was made."""
  rows = [[key, str(value)] for key, value in values.items()]
  return Table(name, caption, [["what", "value"], *rows])


def _save_table(
  folder: pathlib.Path, table: Table, written: list[pathlib.Path]
) -> None:
  name = names.file_name(table.name)
  csv, tex = folder / f"{name}.csv", folder / f"{name}.tex"
  lists.write(csv, pandas.DataFrame(table.rows), header=False)
  files.write_text(tex, latex.table(table.rows, table.caption))
  written += [csv, tex]


def _save_figure(
  folder: pathlib.Path, figure: Figure, written: list[pathlib.Path]
) -> _Drawn:
  png = folder / FIGURES / f"{names.file_name(figure.name)}.png"
  # Without dates in their metadata, equal figures are equal files.
  outputs: dict[pathlib.Path, dict[str, None]] = {
    png: {},
    png.with_suffix(".pdf"): {"CreationDate": None},
  }
  if figure.svg:
    svg = names.file_name(figure.svg.removesuffix(".svg"))
    outputs[folder / f"{svg}.svg"] = {"Date": None}
  with matplotlib.rc_context(style.SETTINGS):
    drawn = figure.draw()
    for file, metadata in outputs.items():
      with files.replacing(file) as scratch:
        drawn.savefig(
          scratch, format=file.suffix[1:], dpi=_DPI, metadata=metadata
        )
      drawn.set_layout_engine("none")  # Keep this layout for the other formats.
  written += outputs
  points = []
  for axes in drawn.axes:
    to_figure = axes.transData + drawn.transFigure.inverted()
    for text in axes.texts:
      if anchor := text.get_url():
        x, y = to_figure.transform(text.get_position())
        points.append((anchor, text.get_text(), 100 * x, 100 * (1 - y)))
  width = round(100 * drawn.get_figwidth())
  return _Drawn(base64.b64encode(png.read_bytes()).decode(), width, points)
