"""The names under which a folder holds suites that are named after files."""

from collections.abc import Sequence
import logging
import pathlib
import unicodedata

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax.storage import store

# A manifest's key. A command that did not store it shortened such names.
AS_TYPED = "suite_names_as_typed"


def resuming(
  suites: Sequence[env.Suite], folder: pathlib.Path
) -> list[env.Suite]:
  """Gives suites their shortened names, if a folder began with those."""
  taken = {suite.name for suite in suites}
  resumed = []
  for suite in suites:
    if (
      isinstance(suite, env.FileSuite)
      and (shortened := suite.with_shortened_name()).name not in taken
      and _began_as(shortened, suite.name, store.read(folder))
    ):
      taken.add(kept(suite, shortened.name))
      suite = shortened
    resumed.append(suite)
  return resumed


def kept(suite: env.Suite, stored: str | None) -> str:
  """Returns a stored name if it is the suite's shortened one, else its own."""
  if not isinstance(suite, env.FileSuite) or stored not in suite.spellings:
    return suite.name
  if stored != suite.name:
    logging.getLogger(__name__).warning(
      "%s stays %s, as this folder began.", suite.name, stored
    )
  return str(stored)


def check_distinct(names: Sequence[str]) -> None:
  """Refuses two names whose files would be the same ones on macOS."""
  seen: dict[str, str] = {}
  for name in names:
    folded = unicodedata.normalize("NFC", name).casefold()
    if seen.setdefault(folded, name) != name:
      raise errors.UserError(
        f"The suites {seen[folded]} and {name} differ only in case or in how "
        "an accent is stored, which some disks ignore. Rename one."
      )


def _began_as(shortened: env.Suite, typed: str, record: store.Record) -> bool:
  """Several suites may share a short name, so the stored starts decide."""
  manifest, name = record.manifest, shortened.name
  first = next((run for run in manifest.runs if name in run["tasks"]), None)
  if first is None or first.get(AS_TYPED) or typed in manifest.suites:
    return False
  starts = {
    (entry.task, entry.trial, entry.start)
    for entry in record.entries.values()
    if entry.suite == name
  }
  return bool(starts) and all(
    task < len(shortened.tasks) and shortened.fingerprint(task, trial) == start
    for task, trial, start in starts
  )
