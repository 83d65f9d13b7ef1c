"""Tables as LaTeX that fit an article's width. Every text stays a text."""

from collections.abc import Sequence
import math
import re
import textwrap

_COMMANDS = {
  "\\": r"\textbackslash{}",
  "~": r"\textasciitilde{}",
  "^": r"\textasciicircum{}",
  "<": r"\textless{}",
  ">": r"\textgreater{}",
  "|": r"\textbar{}",
  "π": r"$\pi$",
}
_ESCAPES = str.maketrans(
  _COMMANDS | {symbol: f"\\{symbol}" for symbol in "&%$#_{}"}
)

# Lengths are in points, for `article` at 10 points and \footnotesize.
_LINE_WIDTH = 345.0
_COLUMN_GAP = 6.0
# The most that a character takes in Computer Modern, by its class.
_NARROW, _USUAL, _WIDE = 3.4, 4.8, 8.8
_LONGEST_WORD = 22
_MOST_LINES = 46
# LaTeX gives up if too many floats wait for a page.
_MOST_WAITING_FLOATS = 10

_Rows = Sequence[Sequence[str]]


def escape(text: str) -> str:
  """Returns a text on one line, with no active character left."""
  return " ".join(text.split()).translate(_ESCAPES)


def table(rows: _Rows, caption: str, label: str = "") -> str:
  """Returns a float that needs no package, or several for a large table."""
  floats: list[str] = []
  for columns in _column_groups(rows):
    head, *body = ([row[column] for column in columns] for row in rows)
    widths = _widths([head, *body])
    for part in _pages(head, body, widths):
      name = re.sub(r"[^\w.-]", "-", label, flags=re.ASCII)
      if floats:
        ending = rf"\caption{{{escape(caption)} (Continued.)}}"
        name += f"-{len(floats) + 1}"
      else:
        ending = rf"\caption{{{escape(caption)}}}"
      if label:
        ending += f"\n\\label{{tab:{name}}}"
      floats.append(_float(head, part, widths, ending))
      if len(floats) % _MOST_WAITING_FLOATS == 0:
        floats[-1] += "\\clearpage\n"
  return "\n".join(floats)


def _float(
  head: Sequence[str], body: _Rows, widths: Sequence[float], ending: str
) -> str:
  def line(row: Sequence[str]) -> str:
    return " & ".join(map(_cell, row, widths)) + r" \\"

  lines = [
    r"\begin{table}[!htbp]",
    r"\centering\footnotesize",
    rf"\setlength{{\tabcolsep}}{{{_COLUMN_GAP / 2:g}pt}}",
    rf"\begin{{tabular}}{{{'l' * len(head)}}}",
    r"\hline",
    line(head),
    r"\hline",
    *map(line, body),
    r"\hline",
    r"\end{tabular}",
    ending,
    r"\end{table}",
    "",
  ]
  return "\n".join(lines)


def _cell(text: str, width: float) -> str:
  # Braces keep a leading [ or * from being read as part of the \\ before it.
  if _length(text) <= width:
    return f"{{{escape(text)}}}"
  words = [
    r"\allowbreak{}".join(map(escape, _pieces(word))) for word in text.split()
  ]
  share = math.floor(1000 * width / _LINE_WIDTH) / 1000
  content = rf"\raggedright{{{' '.join(words)}}}\strut"
  return rf"\parbox[t]{{{share}\linewidth}}{{{content}}}"


def _pieces(word: str) -> list[str]:
  """Splits a word that is too long for any column, such as a digest."""
  if len(word) <= _LONGEST_WORD:
    return [word]
  return [
    piece
    for part in re.split(r"(?<=[_+@/:=])", word)
    for piece in textwrap.wrap(part, _LONGEST_WORD // 2)
  ]


def _length(text: str) -> float:
  return sum(
    _NARROW
    if sign in " .,:;'[]()fijlrst"
    else _USUAL
    if re.match(r"[a-ln-vx-z\d_/*-]", sign)
    else _WIDE
    for sign in text
  )


def _narrowest(texts: Sequence[str]) -> float:
  """Returns the least width into which a column's texts can be wrapped."""
  pieces = [
    piece for text in texts for word in text.split() for piece in _pieces(word)
  ]
  # Sentences and intervals need some room, or they would be a word a line.
  comfortable = min(max(map(_length, texts)), 56)
  return max([comfortable, *map(_length, pieces)]) + 1


def _column_groups(rows: _Rows) -> list[list[int]]:
  """Splits columns that cannot fit, and repeats those that name the rows."""
  needed = [
    _narrowest(texts) + _COLUMN_GAP for texts in zip(*rows, strict=True)
  ]
  keys = 1
  while (
    len({tuple(row[:keys]) for row in rows}) < len(rows)
    and keys + 1 < len(needed)
    and sum(needed[: keys + 1]) < 0.55 * _LINE_WIDTH
  ):
    keys += 1
  groups = [list(range(keys))]
  for column in range(keys, len(needed)):
    taken = sum(needed[other] for other in groups[-1])
    if taken + needed[column] > _LINE_WIDTH:
      groups.append(list(range(keys)))
    groups[-1].append(column)
  return groups


def _widths(rows: _Rows) -> list[float]:
  """Shares the spare room among columns, by how much more each could use."""
  columns = list(zip(*rows, strict=True))
  least = list(map(_narrowest, columns))
  wanted = [
    max(max(map(_length, texts)) - width, 0)
    for texts, width in zip(columns, least, strict=True)
  ]
  spare = _LINE_WIDTH - _COLUMN_GAP * len(columns) - sum(least)
  share = min(1, spare / sum(wanted)) if any(wanted) else 0
  return [
    width + share * more + 1e-6
    for width, more in zip(least, wanted, strict=True)
  ]


def _lines(text: str, width: float) -> int:
  """Returns how many lines a cell takes at most."""
  if _length(text) <= width:
    return 1
  lines, taken = 1, 0.0
  for word in text.split():
    for piece in _pieces(word):
      if taken and taken + _length(piece) > width:
        lines, taken = lines + 1, 0.0
      taken += _length(piece)
    taken += _NARROW
  return lines


def _pages(
  head: Sequence[str], body: _Rows, widths: Sequence[float]
) -> list[_Rows]:
  """Splits rows, since a float cannot go on over a page's end."""
  pages: list[list[Sequence[str]]] = [[]]
  lines, room = 0, _MOST_LINES - max(map(_lines, head, widths))
  for row in body:
    height = max(map(_lines, row, widths))
    if lines + height > room and pages[-1]:
      pages.append([])
      lines = 0
    pages[-1].append(row)
    lines += height
  return list(pages)
