"""Lists that users type or open: CSV, JSON lines or a JSON array."""

import codecs
from collections.abc import Collection, Iterator, Mapping, Sequence
import contextlib
import csv
import dataclasses
import difflib
import io
import json
import logging
import math
import pathlib
import re
import reprlib
from typing import Any
import unicodedata

from vlatrace_jax import errors
from vlatrace_jax.system import files

_DELIMITERS = ",;\t|"
_NOT_BLANK = re.compile(r"\S")
_SPREADSHEETS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")

_log = logging.getLogger(__name__)

# A column's own name, and the others that it may go by.
Columns = Mapping[str, Sequence[str]]


@dataclasses.dataclass(frozen=True)
class Row:
  """An entry of a list.

  Attributes:
    place: Such as `line 3 of samples.csv`, for messages.
    cells: Its values that are not empty, by the columns' own names.
    others: The headings of any other columns in which it has a value.
  """

  place: str
  cells: Mapping[str, Any]
  others: Sequence[str] = ()

  def text(self, name: str) -> str:
    """Returns a cell with its white space tidied, or nothing."""
    value = self.cells.get(name, "")
    if isinstance(value, (list, dict, bool)):
      raise self.error(f"{name} is {reprlib.repr(value)}; it must be a text.")
    if isinstance(value, float) and math.isnan(value):
      raise self.error(f"{name} is NaN. Give a value, or null for none.")
    text = " ".join(str(value).split())
    if re.search(r"[\x00-\x1f\ud800-\udfff]", text):
      raise self.error(f"{name} holds a control character: {text!r}.")
    # A tokenizer reads `e` and a combining accent otherwise than `é`.
    return text if name == "id" else unicodedata.normalize("NFC", text)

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


def json_of(file: pathlib.Path) -> Any:
  """Returns the one value in a JSON file."""
  text = text_of(file)
  with _refusing_bad_json(file):
    return json.loads(text)


def read(
  file: pathlib.Path,
  columns: Columns,
  needed: Sequence[Sequence[str]],
  *,
  has_more: bool = False,
) -> list[Row]:
  """Reads a list. Case, spaces and hyphens in its headings do not matter.

  Args:
    file: The list.
    columns: Those to read. A warning names any others.
    needed: Sets of columns, of each of which a CSV's header must have one.
    has_more: Whether other columns are to be expected, and need no warning.

  Returns:
    Its rows, of which there is at least one.
  """
  text = text_of(file)
  names = {
    _plain(heading): name
    for name, aliases in columns.items()
    for heading in (name, *aliases)
  }
  is_json = file.suffix.lower() in (".json", ".jsonl", ".ndjson")
  if is_json or re.match(r'\s*(\[\s*)?\{\s*"', text):
    entries = _json_entries(file, text)
  else:
    entries = _csv_entries(file, text, names, needed)
  rows = [_row(f"{place} of {file}", pairs, names) for place, pairs in entries]
  if not rows:
    raise errors.UserError(f"{file} has no rows.")
  if not has_more:
    _warn_of_other_columns(file, rows, columns)
  return rows


def leave_out(
  places_by_suite: Mapping[str, Sequence[str]], suites: Collection[str]
) -> None:
  """Names the rows that are for other suites, or refuses a misspelled suite.

  Args:
    places_by_suite: Where those rows are, by the suite that they name.
    suites: The ones that are run.
  """
  spelled = {_plain(suite): suite for suite in suites}
  for name, places in places_by_suite.items():
    if meant := spelled.get(_plain(name)):
      raise errors.UserError(
        f"At {places[0]}: there is no suite {name!r}. Write {meant}."
      )
    _log.warning(
      "%s left out: this run has no suite %r, only %s.",
      some_rows(places),
      name,
      ", ".join(suites),
    )


def some_rows(places: Sequence[str]) -> str:
  """Returns the start of a sentence about rows, up to its `is` or `are`."""
  if len(places) == 1:
    return f"The row at {places[0]} is"
  return f"The row at {places[0]} and {len(places) - 1} more are"


# A negative number, with any interval and verdict after it, is no formula.
_FORMULA_START = (
  r"^(?!-\d[\d.]*%?(?: [\[(][-\d., ]*[\])])?(?:, [a-z]+)?$)([=+@\t\r-])"
)


def write(file: pathlib.Path, table: Any, *, header: bool = True) -> None:
  """Publishes a DataFrame as CSV. A spreadsheet will run none of its texts."""
  guarded = table.copy()
  for name in table.select_dtypes(exclude=["number", "bool"]):
    guarded[name] = table[name].replace(_FORMULA_START, r"'\1", regex=True)
  files.write_text(file, guarded.to_csv(index=False, header=header))


def _plain(heading: str) -> str:
  return re.sub(r"[\s_-]+", "_", heading.strip().lower())


_Entries = Iterator[tuple[str, Sequence[tuple[str, Any]]]]


def _row(
  place: str, pairs: Sequence[tuple[str, Any]], names: Mapping[str, str]
) -> Row:
  cells: dict[str, Any] = {}
  others: list[str] = []
  row = Row(place, cells, others)
  for heading, value in pairs:
    if value is None or (isinstance(value, str) and not value.strip()):
      continue
    name = names.get(_plain(heading))
    if name is None:
      others.append(heading.strip())
    elif name in cells and cells[name] != value:
      raise row.error(f"two columns give the {name}. Keep one of them.")
    else:
      cells[name] = value
  return row


def _warn_of_other_columns(
  file: pathlib.Path, rows: Sequence[Row], columns: Columns
) -> None:
  unused = set(columns).difference(*(row.cells for row in rows))
  for heading in dict.fromkeys(other for row in rows for other in row.others):
    name = _plain(re.sub(r"[(\[].*", "", heading))
    close = difflib.get_close_matches(name, unused, 1, cutoff=0.75)
    _log.warning(
      "The column %s of %s is not used.%s",
      repr(heading) if heading else "without a heading",
      file,
      f" Did you mean {close[0]!r}?" if close else "",
    )


@contextlib.contextmanager
def _refusing_bad_json(file: pathlib.Path) -> Iterator[None]:
  try:
    yield
  except json.JSONDecodeError as error:
    raise errors.UserError(
      f"Line {error.lineno} of {file} is not valid JSON: {error.msg}."
    ) from None
  except RecursionError:
    raise errors.UserError(
      f"{file} nests its brackets too deeply to be read. Remove that value."
    ) from None
  except ValueError as error:
    raise errors.UserError(f"{file} cannot be read: {error}.") from None


def _without_repeats(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
  """Returns a JSON object. Python alone would keep a key's last value."""
  found = dict(pairs)
  for key, value in pairs:
    if found[key] is not value and found[key] != value:
      raise ValueError(f"an entry gives {key!r} twice. Keep one of them")
  return found


def _json_entries(file: pathlib.Path, text: str) -> _Entries:
  decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
  values, line, counted, end = [], 1, 0, 0
  with _refusing_bad_json(file):
    while found := _NOT_BLANK.search(text, end):
      line += text.count("\n", counted, found.start())
      counted = found.start()
      value, end = decoder.raw_decode(text, found.start())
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
  for number, line in enumerate(lines[:first], start=1):
    # One cell is a title. Several may be a row that sorting has moved up.
    if sum(bool(cell.strip()) for cell in line.split(delimiter)) > 1:
      _log.warning(
        "Line %d of %s is not used: it is above the header.", number, file
      )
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
