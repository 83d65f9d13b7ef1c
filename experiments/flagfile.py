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

# A word runs to the next blank outside quotes, which open only at its start or
# after `=`. Elsewhere a quote is a letter.
_WORD = re.compile(r"""(?:(?<![^\s=])(?:"[^"]*"|'[^']*')|\S)+""")


def expand(
  arguments: Sequence[str], within: tuple[pathlib.Path, ...] = ()
) -> list[str]:
  """Replaces each `--flagfile` by the flags in its file."""
  expanded, waiting = [], iter(arguments)
  for argument in waiting:
    flag, equals, value = argument.partition("=")
    if flag not in ("--flagfile", "-flagfile"):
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
  found = []
  for number, line in enumerate(text.splitlines(), start=1):
    spans: list[list[int]] = []
    for word in _WORD.finditer(line):
      if word[0].startswith("#") or word[0] == "\\":
        break
      if word[0].startswith("--" if spans else "-"):
        spans.append([*word.span()])
      elif spans:  # As in absl, a value may hold blanks.
        spans[-1][1] = word.end()
      elif word[0].startswith("//"):
        break
      else:
        raise errors.UserError(
          f"Line {number} of {file} is no flag: {line.strip()!r}. Write "
          "--flag=value, or start a comment with #."
        )
    found += [_tidy(line[start:end]) for start, end in spans]
  return found


def _tidy(flag: str) -> str:
  name, *values = re.split(r"\s*=\s*|\s+", flag, maxsplit=1)
  return "=".join(
    [name, *(re.sub(r"""^(["'])(.*)\1$""", r"\2", value) for value in values)]
  )
