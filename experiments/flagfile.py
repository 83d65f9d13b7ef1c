"""Reads `--flagfile`s: absl's format, and flags pasted from a shell.

absl itself would take quotes, a comment or a second flag on the line as part of
a value, and so write to a folder that the user never named.
"""

import codecs
from collections.abc import Sequence
import pathlib
import re

from vlatrace_jax import errors
from vlatrace_jax.system import files

SHIPPED = pathlib.Path(__file__).with_name("flagfiles")

# What may close each opening quote. Word processors make the curly ones.
_QUOTES = {
  '"': '"”',
  "'": "'’",
  "“": '”“"',
  "”": '”"',
  "„": '“”"',
  "‘": "’'",
  "’": "’'",
  "«": "»",
}
_CURLY_QUOTES = tuple(quote for quote in _QUOTES if not quote.isascii())
# Between two letters, a single quote is an apostrophe.
_QUOTED = "|".join(
  rf"{opening}(?:[^{closing}]|(?<=\w)['’](?=\w))*+[{closing}]"
  for opening, closing in _QUOTES.items()
)
# A word runs to the next blank outside quotes, which open only at its start or
# after `=`. Elsewhere a quote is a letter.
_WORD = re.compile(rf"(?:(?<![^\s=])(?:{_QUOTED})|\S)+")
# Word processors also turn `--` into a dash, with or without a hyphen.
_DASHES = re.compile(r"^[-‐‑‒–—−]+")
# After a flag, `-3` and a lone dash belong to its value.
_LATER_FLAG = re.compile(r"--|-[a-z_]+=|-?[‐‑‒–—−]+-?[a-z]")
# A comment, and what continues a line in sh, cmd and PowerShell.
_ENDS_OF_A_LINE = ("//", "\\", "^", "`")


def expand(
  arguments: Sequence[str], within: tuple[pathlib.Path, ...] = ()
) -> list[str]:
  """Replaces each `--flagfile` by the flags in its file."""
  expanded, waiting = [], iter(arguments)
  for argument in waiting:
    flag, equals, value = argument.partition("=")
    if flag not in ("--flagfile", "-flagfile"):
      if not within and (value or flag).startswith(_CURLY_QUOTES):
        raise errors.UserError(
          f"{argument} has curly quotes, which a shell takes for letters. Use "
          "straight ones."
        )
      expanded.append(argument)
      continue
    name = value if equals else next(waiting, "")
    file = _find(
      name, built_in=any(outer.parent == SHIPPED for outer in within)
    )
    if file in within:
      raise errors.UserError(f"The flagfile {file} includes itself.")
    expanded += expand(_read(file), (*within, file))
  return expanded


def _find(name: str, *, built_in: bool) -> pathlib.Path:
  """Returns a user's file, or else the built-in one of that name."""
  file = files.user_path("--flagfile", name)
  if (file.is_file() and not built_in) or not re.fullmatch(r"\w+", name):
    return file
  shipped = {path.stem: path for path in sorted(SHIPPED.glob("*.flags"))}
  if name not in shipped:
    raise errors.UserError(
      f"--flagfile={file} cannot be read: there is no such file. The built-in "
      f"ones are {', '.join(shipped)}."
    )
  return shipped[name]


def _read(file: pathlib.Path) -> list[str]:
  try:
    content = file.read_bytes()
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if wide else "utf-8-sig")
  except (OSError, UnicodeError) as error:
    reason = getattr(error, "strerror", "it is not UTF-8 text")
    raise errors.UserError(
      f"--flagfile={file} cannot be read: {reason}."
    ) from None
  found: list[str] = []
  for number, line in enumerate(text.splitlines(), start=1):
    try:
      found += map(_tidy, _split(line))
    except ValueError as error:
      raise errors.UserError(f"Line {number} of {file} {error}.") from None
  return found


def _split(line: str) -> list[str]:
  """Returns each flag of a line, with its value."""
  spans: list[list[int]] = []
  for word in _WORD.finditer(line):
    if word[0].startswith("#") or word[0] in _ENDS_OF_A_LINE:
      break
    if (_LATER_FLAG if spans else _DASHES).match(word[0]):
      spans.append([*word.span()])
    elif spans:  # As in absl, a value may hold blanks.
      spans[-1][1] = word.end()
    elif word[0].startswith("//"):
      break
    else:
      raise ValueError(
        f"is no flag: {line.strip()!r}. Write --flag=value, or start a comment "
        "with #"
      )
  return [line[start:end] for start, end in spans]


def _tidy(flag: str) -> str:
  name, *values = re.split(r"\s*=\s*|\s+", flag, maxsplit=1)
  if not name.isascii():
    name = _DASHES.sub("--", name, count=1)
  return "=".join([name, *map(_unquoted, values)])


def _unquoted(value: str) -> str:
  if re.fullmatch(_QUOTED, value):
    return value[1:-1]
  # absl reads the items of a list as CSV, so those may have quotes.
  is_list = re.match(r'"[^"]*",', value)
  if value.startswith(tuple(_QUOTES)) and not is_list:
    raise ValueError(
      f"has quotes that do not enclose the value {value}. Put one pair around "
      "all of it"
    )
  return value
