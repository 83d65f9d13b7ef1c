"""What every command shares: parsing, messages and exit codes.

Nothing here or at the top of a command's module loads JAX, so that `--help`
answers at once.
"""

import atexit
from collections.abc import Callable, Mapping, Sequence
import dataclasses
import errno
import gc
import io
import logging
import os
import sys
from typing import Any, NamedTuple

from absl import flags

from vlatrace_jax import errors
from vlatrace_jax.experiments import cluster
from vlatrace_jax.experiments import flagfile
from vlatrace_jax.system import limits
from vlatrace_jax.system import stopping

_BAD_INPUT = 2
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_DEFINERS: Mapping[type, Any] = {
  bool: flags.DEFINE_boolean,
  int: flags.DEFINE_integer,
  float: flags.DEFINE_float,
  str: flags.DEFINE_string,
  list: flags.DEFINE_list,
}


class Flag(NamedTuple):
  """A flag's definition, without its name.

  Attributes:
    kind: `bool`, `int`, `float`, `str`, or `list` for texts between commas.
    help: What it does.
    default: Its value if it is left out.
  """

  kind: type
  help: str
  default: Any = None


@dataclasses.dataclass(frozen=True)
class Command:
  """One of the commands of `vlatrace`.

  Attributes:
    name: What follows `vlatrace`.
    about: Its help text.
    define: Adds its flags.
    main: Does its job, given the flags and any words, and returns a status.
    words: How its positional arguments look in the usage line, if it has any.
  """

  name: str
  about: str | None
  define: Callable[[flags.FlagValues], None]
  main: Callable[..., int]
  words: str = ""

  def run(self, arguments: Sequence[str]) -> int:
    """Runs it, and returns its exit status. Bad input gets no traceback."""
    values = flags.FlagValues()
    self.define(values)
    if {"-h", "-help", "--help", "--helpfull", "--helpshort"} & set(arguments):
      print(self._help(values))
      return 0
    _set_up_process()
    try:
      with stopping.on_sigterm(), errors.naming_flags(list(values)):
        words = self._parse(values, arguments)
        limits.refuse_too_large(typed(values))  # Before the slow imports.
        if "coordinator_address" in values:
          cluster.join(values)
        return self.main(values, *words)
    except (errors.UserError, OSError) as error:
      message = f"vlatrace {self.name}: {error}"
      if isinstance(error, OSError) and error.errno in _DISK_FULL:
        message += ". Free some space, and run the same command again to go on."
      print(message, file=sys.stderr)
      return _BAD_INPUT
    except KeyboardInterrupt:
      print(stopping.MESSAGE, file=sys.stderr)
      return stopping.STATUS
    except (MemoryError, RuntimeError) as error:
      if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
        fix = "Lower --batch_size or --policy_batch_size, or use bfloat16."
      elif "Unable to initialize backend" in str(error):
        fix = "Unset JAX_PLATFORMS, or run `vlatrace doctor`."
      else:
        raise
      cause = str(error).partition("\n")[0] or "Out of memory."
      print(f"vlatrace {self.name}: {cause} {fix}", file=sys.stderr)
      return 1

  def _parse(
    self, values: flags.FlagValues, arguments: Sequence[str]
  ) -> list[str]:
    see_help = f"See `vlatrace {self.name} --help`."
    try:
      _, *words = values([self.name, *flagfile.expand(arguments)])
    except flags.Error as error:
      raise errors.UserError(f"{str(error).rstrip('.')}. {see_help}") from None
    if words and not self.words:
      raise errors.UserError(
        f"{words[0]!r} belongs to no flag. Write --flag=value, and lists as "
        f"a,b,c without spaces. {see_help}"
      )
    for name, value in typed(values).items():
      items = value if isinstance(value, list) else [value]
      if not items or any(str(item).strip() == "" for item in items):
        raise errors.UserError(
          f"--{name} is empty or has an empty item. Give it a value, or leave "
          "it out."
        )
      if str(items[0]).startswith("--"):
        raise errors.UserError(f"--{name} has no value before {items[0]}.")
    return words

  def _help(self, values: flags.FlagValues) -> str:
    lines = [f"Usage: vlatrace {self.name} {self.words}".rstrip() + " [flags]"]
    lines += ["", (self.about or "").strip(), "", "Flags:"]
    for name in values:
      default = values[name].default_unparsed
      text = values[name].help + ("" if default is None else f" [{default}]")
      lines += [f"  --{name}", flags.text_wrap(text, 80, " " * 6)]
    return "\n".join(
      [
        *lines,
        "  --flagfile",
        "      A file of more flags, or a built-in one such as table2.",
      ]
    )


def define(values: flags.FlagValues, by_name: Mapping[str, Flag]) -> None:
  """Adds some flags."""
  for name, flag in by_name.items():
    _DEFINERS[flag.kind](name, flag.default, flag.help, flag_values=values)


def typed(values: flags.FlagValues) -> dict[str, Any]:
  """Returns the flags that the user gave."""
  return {name: values[name].value for name in values if values[name].present}


def require(values: flags.FlagValues, *names: str) -> None:
  """Raises if a flag without a default was left out."""
  for name in names:
    if values[name].value is None:
      raise errors.UserError(f"--{name} is required. {values[name].help}")


def print_table(rows: Sequence[Sequence[str]]) -> None:
  """Prints texts in columns, after an empty line."""
  widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
  print()
  for row in rows:
    print("   ".join(map(str.ljust, row, widths)).rstrip())


class _Formatter(logging.Formatter):
  def format(self, record: logging.LogRecord) -> str:
    prefix = "Warning: " if record.levelno >= logging.WARNING else ""
    return prefix + super().format(record)  # With any traceback.


def set_up_log() -> None:
  """Sends the package's messages to the standard error stream."""
  log = logging.getLogger("vlatrace_jax")
  handler = logging.StreamHandler()
  handler.setFormatter(_Formatter())
  log.handlers, log.propagate = [handler], False
  log.setLevel(logging.INFO)


def _set_up_process() -> None:
  set_up_log()
  if isinstance(sys.stdout, io.TextIOWrapper):  # Its locale may be ASCII.
    sys.stdout.reconfigure(errors="backslashreplace")
  # Only the rendering processes may load OpenGL, which can fail at import.
  os.environ.setdefault("VLATRACE_GL", os.environ.get("MUJOCO_GL", ""))
  os.environ["MUJOCO_GL"] = "disable"
  # Warp and the renderer need room on the GPU too.
  os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
  # Imports and tracing make millions of objects that last. Searching them for
  # cycles took a tenth of a small sweep's time, much of it at exit.
  gc.set_threshold(20_000)
  atexit.register(gc.freeze)
