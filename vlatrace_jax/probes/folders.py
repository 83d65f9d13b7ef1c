"""Makes the report of any of our folders, or of several side by side."""

from collections.abc import Mapping, Sequence
import dataclasses
import os
import pathlib

from vlatrace_jax import errors
from vlatrace_jax.probes import chains
from vlatrace_jax.probes import counterfactuals
from vlatrace_jax.probes import edits
from vlatrace_jax.probes import knockouts
from vlatrace_jax.probes import masks
from vlatrace_jax.probes import published
from vlatrace_jax.probes.attention import sections as attention_sections
from vlatrace_jax.probes.attention import tables as attention_tables
from vlatrace_jax.probes.attention import views as attention_views
from vlatrace_jax.probes.representations import sections as cka_sections
from vlatrace_jax.probes.screening import sections as screen_sections
from vlatrace_jax.report import page
from vlatrace_jax.report import provenance
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.runs import labels as labels_lib
from vlatrace_jax.runs import tables
from vlatrace_jax.storage import folder as folder_lib
from vlatrace_jax.storage import store
from vlatrace_jax.storage import videos
from vlatrace_jax.system import lists

# Folders inside a run folder that its report takes in.
CKA, EARLIER = "cka", "earlier"

_OTHERS = {"cka": cka_sections.stored, "screen": screen_sections.stored}


@dataclasses.dataclass(frozen=True)
class Results(tables.Results):
  """What `sweep.run` returns.

  Attributes:
    findings: The sentences that open the report, if one was written.
    shown: Its tables, by their names under `tables/`.
  """

  findings: tuple[str, ...] = ()
  shown: Mapping[str, page.Table] = dataclasses.field(default_factory=dict)


def results(run: run_lib.Run) -> Results:
  """Returns a run's results with all its tables, and writes nothing."""
  found = {"tasks": run.by_task, "paired": run.paired}
  for probe in (edits, counterfactuals, attention_tables, chains):
    found |= probe.tables(run)
  return dataclasses.replace(Results(**vars(run.results)), tables=found)


def publish(record: store.Record) -> Results:
  """Replaces a run folder's report and its tables."""
  run, folder = run_lib.Run(record), record.folder
  found = results(run)
  sections, notes = _of_run(run, found, folder)
  page.publish(folder, f"Trace: {folder.name}", sections, notes=notes)
  return dataclasses.replace(
    found,
    findings=tuple(text for it in sections for text in it.findings),
    shown={
      block.name: block
      for section in sections
      for block in section.blocks
      if isinstance(block, page.Table)
    },
  )


def rebuild(
  sources: Sequence[pathlib.Path],
  target: pathlib.Path,
  labels: pathlib.Path | None = None,
) -> list[str]:
  """Writes the report of some folders in `target`, and returns its findings."""
  names = _names(sources)
  sections: list[page.Section] = []
  notes: list[str] = []
  runs: dict[str, run_lib.Run] = {}
  for number, (name, source) in enumerate(zip(names, sources, strict=True), 1):
    prefix = f"run{number}_" if len(sources) > 1 else ""
    if (probe := kind(source)) in _OTHERS:
      own, said = _OTHERS[probe](source)
    else:
      record = store.read(source)
      if labels is not None:
        record.manifest.labels = labels_lib.read(labels, record.manifest.suites)
      run = runs[name] = run_lib.Run(record, prefix)
      if source == target:
        tables.publish(run.results)
      own, said = _of_run(run, results(run), target)
    sections += [_named(it, name, prefix) for it in own] if prefix else own
    notes += [f"{name}: {it}" for it in said] if prefix else said
  if labels is not None and not runs:
    raise errors.UserError(
      "--labels needs a folder of counterfactual episodes."
    )
  if len(runs) > 1:
    sections.insert(0, provenance.side_by_side(runs))
  page.publish(target, f"Trace: {', '.join(names)}", sections, notes=notes)
  return [text for section in sections for text in section.findings]


def kind(folder: pathlib.Path) -> str:
  """Returns `cka`, `screen` or `run`, or refuses a folder that is not ours."""
  return folder_lib.kind_of(folder)


def _of_run(
  run: run_lib.Run, found: Results, target: pathlib.Path
) -> tuple[list[page.Section], list[str]]:
  """Writes a run's tables, and returns its sections and notes."""
  folder, notes = run.record.folder, list(found.notes)
  for name, table in found.tables.items():
    lists.write(target / f"{run.prefix}{name}.csv", table)
  sections: list[page.Section] = []
  if (folder / CKA / store.MANIFEST).exists():
    sections, said = cka_sections.stored(folder / CKA)
    notes += said
  stages, measured = {}, {}
  if (folder / EARLIER / store.MANIFEST).exists():
    earlier = run_lib.Run(store.read(folder / EARLIER))
    averaged = ("layers", "heads", "denoising_steps", "cameras")
    if all(
      earlier.manifest.attention.get(it) == run.manifest.attention.get(it)
      for it in averaged
    ):
      name = f"{provenance.checkpoint(earlier)} (earlier)"
      stages[name], measured[name] = earlier, attention_tables.tables(earlier)
  name = provenance.checkpoint(run)
  stages[name], measured[name] = run, dict(found.tables)
  films = {
    file.stem: pathlib.Path(os.path.relpath(file, target)).as_posix()
    for file in sorted((folder / videos.FOLDER).glob("[!.]*.mp4"))
    if not file.stem.endswith(".overlay")
  }
  return [
    *sections,
    *knockouts.sections(run),
    *chains.sections(found.tables),
    *attention_sections.sections(run, measured),
    *attention_views.sections(stages, target),
    *masks.sections(run),
    *edits.sections(run, found.tables),
    *counterfactuals.sections(run, found.tables),
    *published.sections(run, found.tables),
    *([page.Section("Videos", [page.Links(films)])] if films else []),
    *provenance.sections(run),
  ], notes


def _names(sources: Sequence[pathlib.Path]) -> list[str]:
  """Returns as much of each path's end as tells them apart."""
  for count in range(1, max(len(it.parts) for it in sources) + 1):
    names = ["/".join(it.parts[-count:]) for it in sources]
    if len(set(names)) == len(names):
      return names
  raise errors.UserError("Name each folder once.")


def _named(section: page.Section, name: str, prefix: str) -> page.Section:
  blocks = [
    dataclasses.replace(it, name=prefix + it.name)
    if isinstance(it, (page.Figure, page.Table))
    else it
    for it in section.blocks
  ]
  return page.Section(
    f"{section.title} ({name})",
    blocks,
    [f"{name}. {it}" for it in section.findings],
    section.panels,
    stage=name,
  )
