"""What a report is made of. `publish` writes it as one file, and its parts."""

import base64
from collections.abc import Callable, Collection, Mapping, Sequence
import dataclasses
import io
import pathlib
from typing import Any, NamedTuple, Self

import jinja2
import matplotlib
from matplotlib import axes as axes_lib
from matplotlib import figure as figure_lib
import pandas

from vlatrace_jax.report import latex
from vlatrace_jax.report import style
from vlatrace_jax.system import files
from vlatrace_jax.system import lists
from vlatrace_jax.system import names

NAME = "report.html"
FIGURES, TABLES = "figures", "tables"
# The headings that sections share, in their order. See `Section.stage`.
OUTCOMES = "How well it does"
PATHWAYS = "Which pathways it needs"
BEHAVIOUR = "What it responds to"
REPRESENTATIONS = "What training changed"
STAGES = (OUTCOMES, PATHWAYS, BEHAVIOUR, REPRESENTATIONS)

_DPI = 150
_PIXELS_PER_INCH = 120  # On the page, where there is room.
_MOST_VIDEO_BYTES = 3_000_000
_MOST_UNFOLDED_ROWS, _MOST_UNFOLDED_CELLS = 30, 120


class Finding(str):
  """A sentence for the top of the page. A plain text does too.

  Attributes:
    evidence: The name of the figure or table that it links to. By default that
      is its section's first figure, or else its first table.
    cells: The `(label, suite)` of each comparison whose result it gives.
  """

  evidence: str
  cells: frozenset[tuple[str, str]]

  def __new__(
    cls,
    text: str,
    evidence: str = "",
    cells: Collection[tuple[str, str]] = (),
  ) -> Self:
    """Makes a finding of a text."""
    finding = super().__new__(cls, text)
    finding.evidence, finding.cells = evidence, frozenset(cells)
    return finding


@dataclasses.dataclass(frozen=True)
class Figure:
  """A figure.

  Attributes:
    name: Of its files.
    caption: What it shows.
    draw: Draws it.
    svg: A further file to write it to, in the report's folder.
    parts: Draw its panels one by one, so that a narrow page can stack them.
  """

  name: str
  caption: str
  draw: Callable[[], figure_lib.Figure]
  svg: str = ""
  parts: Sequence[Callable[[], figure_lib.Figure]] = ()


@dataclasses.dataclass(frozen=True)
class Table:
  """A table for people.

  Attributes:
    name: Of its files.
    caption: What it shows.
    rows: Texts, under a row of headings.
    folded: Whether the page hides it until it is asked for, as it does any long
      table.
    anchors: The episodes that a cell leads to, by its row and column. See
      `comparisons.anchor`.
  """

  name: str
  caption: str
  rows: Sequence[Sequence[str]]
  folded: bool = False
  anchors: Mapping[tuple[int, int], str] = dataclasses.field(
    default_factory=dict
  )

  @property
  def is_long(self) -> bool:
    """Whether it would push a section's figures out of sight."""
    cells = sum(map(len, self.rows))
    return len(self.rows) > _MOST_UNFOLDED_ROWS or cells > _MOST_UNFOLDED_CELLS


@dataclasses.dataclass(frozen=True)
class Videos:
  """Video files by their titles. The page holds as many as it has room for."""

  files: Mapping[str, pathlib.Path]


@dataclasses.dataclass(frozen=True)
class Explorer:
  """A run's episodes, as `explorer.js` reads them."""

  data: Mapping[str, Any]


Block = str | Figure | Table | Videos | Explorer


@dataclasses.dataclass(frozen=True)
class Section:
  """A heading, and paragraphs, figures and tables under it.

  Attributes:
    title: The heading.
    blocks: Its content.
    findings: What it adds to the top of the page.
    about: Explains its method and its terms, before those findings.
    stage: A heading that it shares with its neighbours.
  """

  title: str
  blocks: Sequence[Block]
  findings: Sequence[str] = ()
  about: str = ""
  stage: str = ""


class Content(NamedTuple):
  """A page, or one folder's part of it.

  Attributes:
    sections: Its body.
    notes: What a reader must know first.
    introduction: The paragraphs under the title.
    diagram: A figure to show beside the findings.
  """

  sections: Sequence[Section]
  notes: Sequence[str] = ()
  introduction: Sequence[str] = ()
  diagram: Figure | None = None

  @property
  def findings(self) -> list[str]:
    """The sentences that open the page."""
    return [text for section in self.sections for text in section.findings]

  @property
  def blocks(self) -> list[Block]:
    """Those of all its sections, after any diagram."""
    body = [block for section in self.sections for block in section.blocks]
    return [self.diagram, *body] if self.diagram else body

  @property
  def tables(self) -> dict[str, Table]:
    """Its tables, by name."""
    return {
      block.name: block for block in self.blocks if isinstance(block, Table)
    }


class _Drawn(NamedTuple):
  png: str
  width: int
  height: int
  points: list[tuple[str, str, float, float]]  # Anchor, title, left and top.


class _Saved(NamedTuple):
  """A figure's or a table's number, and its files as they are embedded."""

  number: str
  downloads: Mapping[str, str]
  plots: Sequence[_Drawn] = ()

  @property
  def anchor(self) -> str:
    return self.number.lower().replace(" ", "-")


def link(
  axes: axes_lib.Axes, x: float, y: float, anchor: str, title: str
) -> None:
  """Makes a point of a figure lead to the episodes of `comparisons.anchor`."""
  axes.text(x, y, title, url=anchor, visible=False, in_layout=False)


def facts(name: str, caption: str, values: Mapping[str, Any]) -> Table:
  """Lays out how something was made."""
  rows = [[key, str(value)] for key, value in values.items()]
  return Table(name, caption, [["what", "value"], *rows], folded=True)


def publish(
  folder: pathlib.Path, title: str, content: Content
) -> list[pathlib.Path]:
  """Replaces a folder's report, and returns its figures' and tables' files."""
  written: list[pathlib.Path] = []
  # By `id`, since a figure and a table may share a name.
  saved: dict[int, _Saved] = {}
  for kind in (Figure, Table):
    blocks = [block for block in content.blocks if isinstance(block, kind)]
    for number, block in enumerate(blocks, start=1):
      own: list[pathlib.Path] = []
      plots: Sequence[_Drawn] = ()
      if isinstance(block, Figure):
        plots = _save_figure(folder, block, own)
      elif isinstance(block, Table):
        _save_table(folder / TABLES, block, own)
      downloads = {
        file.name: _encoded(file.read_bytes())
        for file in own
        if file.suffix in (".pdf", ".csv", ".tex")
      }
      saved[id(block)] = _Saved(f"{kind.__name__} {number}", downloads, plots)
      written += own
  environment = jinja2.Environment(
    loader=jinja2.FileSystemLoader(pathlib.Path(__file__).parent),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
  )
  environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
  text = environment.get_template("page.html").render(
    title=title,
    content=content,
    saved=lambda block: saved[id(block)],
    evidence=lambda *about: saved.get(id(_evidence(*about))),
    videos=_embedded_videos(content),
  )
  files.write_text(folder / NAME, text)
  return written


def _evidence(section: Section, finding: str) -> Figure | Table | None:
  """Returns the block that a finding links to, if its section has any."""
  name = finding.evidence if isinstance(finding, Finding) else ""
  blocks = [one for one in section.blocks if isinstance(one, Figure | Table)]
  return min(
    blocks,
    key=lambda block: (block.name != name, isinstance(block, Table)),
    default=None,
  )


def _embedded_videos(content: Content) -> dict[pathlib.Path, str]:
  embedded, room = {}, _MOST_VIDEO_BYTES
  for block in content.blocks:
    for file in block.files.values() if isinstance(block, Videos) else ():
      if (size := file.stat().st_size) <= room:
        embedded[file], room = _encoded(file.read_bytes()), room - size
  return embedded


def _encoded(content: bytes) -> str:
  return base64.b64encode(content).decode()


def _save_table(
  folder: pathlib.Path, table: Table, written: list[pathlib.Path]
) -> None:
  name = names.file_name(table.name)
  csv, tex = folder / f"{name}.csv", folder / f"{name}.tex"
  lists.write(csv, pandas.DataFrame(table.rows), header=False)
  files.write_text(tex, latex.table(table.rows, table.caption, label=name))
  written += [csv, tex]


def _save_figure(
  folder: pathlib.Path, figure: Figure, written: list[pathlib.Path]
) -> list[_Drawn]:
  """Writes a figure's files, and returns what the page shows of it."""
  png = folder / FIGURES / f"{names.file_name(figure.name)}.png"
  # Without dates in their metadata, equal figures are equal files.
  outputs: dict[pathlib.Path, dict[str, None]] = {
    png: {},
    png.with_suffix(".pdf"): {"CreationDate": None},
  }
  if figure.svg:
    svg = names.file_name(figure.svg.removesuffix(".svg"))
    outputs[folder / f"{svg}.svg"] = {"Date": None}
  written += outputs
  with matplotlib.rc_context(style.SETTINGS):
    drawn = figure.draw()
    for file, metadata in outputs.items():
      with files.replacing(file) as scratch:
        drawn.savefig(
          scratch, format=file.suffix[1:], dpi=_DPI, metadata=metadata
        )
      drawn.set_layout_engine("none")  # Keep this layout for the other formats.
    if len(figure.parts) < 2:
      return [_for_page(drawn, png.read_bytes())]
    parts = []
    for draw_part in figure.parts:
      part, content = draw_part(), io.BytesIO()
      part.savefig(content, format="png", dpi=_DPI)
      parts.append(_for_page(part, content.getvalue()))
    return parts


def _for_page(drawn: figure_lib.Figure, png: bytes) -> _Drawn:
  points = []
  for axes in drawn.axes:
    to_figure = axes.transData + drawn.transFigure.inverted()
    for text in axes.texts:
      if anchor := text.get_url():
        x, y = to_figure.transform(text.get_position())
        points.append((anchor, text.get_text(), 100 * x, 100 * (1 - y)))
  width, height = (
    round(_PIXELS_PER_INCH * side) for side in drawn.get_size_inches()
  )
  return _Drawn(_encoded(png), width, height, points)
