"""Fetches LIBERO's and robosuite's files into the cache, about 620 MB.

Every file is pinned and checksummed. Run it again to resume, or to repair the
copy. VLATRACE_CACHE moves the cache from ~/.cache/vlatrace.
"""

import sys

from absl import flags

from vlatrace_jax import errors
from vlatrace_jax.experiments import command


def _define(values: flags.FlagValues) -> None:
  flags.DEFINE_string(
    "libero_url",
    None,
    "A mirror that serves the files of LIBERO's repository, or a .zip archive "
    "of it. By default GitHub.",
    flag_values=values,
  )
  flags.DEFINE_string(
    "robosuite_url",
    None,
    "The address or path of robosuite 1.4.1's wheel. By default pip finds it.",
    flag_values=values,
  )


def _main(values: flags.FlagValues, *names: str) -> int:
  if names != ("libero",):
    raise errors.unknown("download", " ".join(names), ["libero"])

  from vlatrace_jax.envs.libero import downloading

  folders = downloading.download(values.libero_url, values.robosuite_url)
  print("Complete and checked:", *folders, sep="\n  ")
  return 0


COMMAND = command.Command("download", __doc__, _define, _main, words="libero")

if __name__ == "__main__":
  sys.exit(COMMAND.run(sys.argv[1:]))
