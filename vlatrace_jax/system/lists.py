"""Lists that users type or open: CSV, JSON lines or a JSON array."""

import codecs
from collections.abc import Iterator, Mapping, Sequence
import csv
import dataclasses
import difflib
import io
import json
import logging
import pathlib
import re
from typing import Any

from vlatrace_jax import errors
from vlatrace_jax.system import files

_DELIMITERS = ",;\t|"
_SPREADSHEETS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")

# A column's own name, and the others that it may go by.
Columns = Mapping[str, Sequence[str]]


@dataclasses.dataclass(frozen=True)
class Row:
  """An entry of a list.

  Attributes:
    place: Such as `line 3 of samples.csv`, for messages.
    cells: Its values that are not empty, by the columns' own names.
  """

  place: str
  cells: Mapping[str, Any]

  def text(self, name: str) -> str:
    """Returns a cell with its white space tidied, or nothing."""
    value = self.cells.get(name, "")
    if isinstance(value, (list, dict, bool)):
      raise self.error(f"{name} is {json.dumps(value)}; it must be a text.")
    text = " ".join(str(value).split())
    if re.search(r"[\x00-\x1f]", text):
      raise self.error(f"{name} holds a control character: {text!r}.")
    return text

  def number_or_name(self, name: str) -> str:
    """Returns a cell in lower case. A spreadsheet may have made 3.0 of 3."""
    return re.sub(r"^0*(\d+)(\.0*)?$", r"\1", self.text(name).lower())

  def error(self, problem: str) -> errors.UserError:
    """Returns an error that says where this row is."""
    return errors.UserError(f"At {self.place}: {problem}")


def text_of(file: pathlib.Path) -> str:
  """Returns a file that is in UTF-8, or in UTF-16 with a byte-order mark."""
  if not file.is_file():
    raise errors.UserError(f"{file} does not exist, or is not a file.")
  content = file.read_bytes()
  if content.startswith(_SPREADSHEETS):
    raise errors.UserError(f"{file} is a workbook. Save it as CSV UTF-8.")
  wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
  try:
    return content.decode("utf-16" if wide else "utf-8-sig")
  except UnicodeDecodeError as error:
    line = content.count(b"\n", 0, error.start) + 1
    raise errors.UserError(
      f"Line {line} of {file} is not UTF-8. Save the file as UTF-8."
    ) from None


def read(
  file: pathlib.Path, columns: Columns, needed: Sequence[Sequence[str]]
) -> list[Row]:
  """Reads a list. Case, spaces and hyphens in its headings do not matter.

  Args:
    file: The list.
    columns: Those to read. Others are ignored.
    needed: Sets of columns, of each of which a CSV's header must have one.

  Returns:
    Its rows, of which there is at least one.
  """
  text = text_of(file)
  names = {
    heading: name
    for name, aliases in columns.items()
    for heading in (name, *aliases)
  }
  is_json = file.suffix.lower() in (".json", ".jsonl", ".ndjson")
  if is_json or re.match(r'\s*(\[\s*)?\{\s*"', text):
    entries = _json_entries(file, text)
  else:
    entries = _csv_entries(file, text, names, needed)
  rows, ignored = [], set()
  for place, pairs in entries:
    cells: dict[str, Any] = {}
    row = Row(f"{place} of {file}", cells)
    for heading, value in pairs:
      name = names.get(_plain(heading))
      blank = value is None or (isinstance(value, str) and not value.strip())
      if name is None:
        ignored.add(_plain(heading))
      elif not blank and repr(cells.setdefault(name, value)) != repr(value):
        raise row.error(f"two columns give the {name}. Keep one of them.")
    rows.append(row)
  if not rows:
    raise errors.UserError(f"{file} has no rows.")
  unused = set(columns).difference(*(row.cells for row in rows))
  for heading in sorted(ignored):
    for close in difflib.get_close_matches(heading, unused, 1, cutoff=0.75):
      logging.getLogger(__name__).warning(
        "The column %r of %s is ignored. Did you mean %r?", heading, file, close
      )
  return rows


def write(file: pathlib.Path, table: Any, *, header: bool = True) -> None:
  """Publishes a DataFrame as CSV. A spreadsheet will run none of its texts."""
  guarded = table.copy()
  for name in table.select_dtypes(exclude=["number", "bool"]):
    guarded[name] = table[name].replace(r"^([=+@\t\r-])", r"'\1", regex=True)
  files.write_text(file, guarded.to_csv(index=False, header=header))


def _plain(heading: str) -> str:
  return re.sub(r"[\s_-]+", "_", heading.strip().lower())


_Entries = Iterator[tuple[str, Sequence[tuple[str, Any]]]]


def _json_entries(file: pathlib.Path, text: str) -> _Entries:
  decoder, values, end = json.JSONDecoder(), [], 0
  while start := re.compile(r"\S").search(text, end):
    line = text.count("\n", 0, start.start()) + 1
    try:
      value, end = decoder.raw_decode(text, start.start())
    except json.JSONDecodeError as error:
      raise errors.UserError(
        f"Line {error.lineno} of {file} is not valid JSON: {error.msg}."
      ) from None
    values.append((f"line {line}", value))
  if len(values) == 1:
    whole = values[0][1]
    if isinstance(whole, dict) and len(whole) == 1:  # As in {"edits": [...]}.
      (whole,) = whole.values()
    if isinstance(whole, list):
      values = [
        (f"entry {number}", entry)
        for number, entry in enumerate(whole, start=1)
      ]
  for place, value in values:
    if not isinstance(value, dict):
      raise errors.UserError(f"At {place} of {file}: expected {{...}}.")
    yield place, list(value.items())


def _csv_entries(
  file: pathlib.Path,
  text: str,
  names: Mapping[str, str],
  needed: Sequence[Sequence[str]],
) -> _Entries:
  lines = io.StringIO(text, newline="").readlines()
  first, delimiter, header = _find_header(file, lines, names, needed)
  reader = csv.reader(
    lines[first + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True
  )
  while header and not header[-1].strip():
    header.pop()
  number = first + 2
  try:
    for cells in reader:
      if any(cell.strip() for cell in cells[len(header) :]):
        raise csv.Error(
          f"it has more cells than the header. Put a text that holds "
          f"{delimiter!r} in double quotes"
        )
      if any(cell.strip() for cell in cells):
        yield f"line {number}", list(zip(header, cells, strict=False))
      number = first + 2 + reader.line_num
  except csv.Error as error:
    raise errors.UserError(
      f"Line {number} of {file} cannot be read: {error}."
    ) from None


def _find_header(
  file: pathlib.Path,
  lines: Sequence[str],
  names: Mapping[str, str],
  needed: Sequence[Sequence[str]],
) -> tuple[int, str, list[str]]:
  """Returns the first line that has the needed columns, and how it is split."""
  for index, line in enumerate(lines[:100]):
    for delimiter in _DELIMITERS:
      header = next(
        csv.reader([line[:9999]], delimiter=delimiter, skipinitialspace=True)
      )
      found = {names.get(_plain(cell)) for cell in header}
      if all(found.intersection(options) for options in needed):
        return index, delimiter, header
  wanted = ", and ".join(" or ".join(options) for options in needed)
  raise errors.UserError(
    f"{file} has no header row. It needs the columns {wanted}."
  )
