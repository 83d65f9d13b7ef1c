"""Makes the report on any of our folders from the sections of every probe."""

from collections.abc import Mapping, Sequence
import dataclasses
import pathlib

from vlatrace_jax import errors
from vlatrace_jax.interventions import labels as labels_lib
from vlatrace_jax.interventions import matched_control
from vlatrace_jax.probes import matched_controls
from vlatrace_jax.probes import published
from vlatrace_jax.probes import registry
from vlatrace_jax.probes.recordings import folder as data_folder
from vlatrace_jax.probes.recordings import sections as data_sections
from vlatrace_jax.report import comparisons
from vlatrace_jax.report import explorer
from vlatrace_jax.report import folder as report_folder
from vlatrace_jax.report import model_comparison
from vlatrace_jax.report import page
from vlatrace_jax.report import pathways
from vlatrace_jax.report import provenance
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.report import wording
from vlatrace_jax.runs import goal_labels
from vlatrace_jax.runs import tables
from vlatrace_jax.storage import folder as folder_lib
from vlatrace_jax.storage import merging
from vlatrace_jax.storage import store
from vlatrace_jax.storage import videos
from vlatrace_jax.system import files
from vlatrace_jax.system import lists

Results = tables.Results


def table_names() -> list[str]:
  """Returns the CSV files that a report may write, without their endings."""
  names = ["tasks", "paired", matched_controls.TABLE]
  for probe in registry.load_all().values():
    names += probe.table_names
  return names


def refuse_overwriting(
  folder: pathlib.Path, **inputs: files.PathLike | None
) -> None:
  """Refuses a run folder whose tables would replace files of the user's.

  Args:
    folder: The run folder, which may be new.
    **inputs: The files that the run reads, by their options' names.
  """
  written = [folder / f"{name}.csv" for name in table_names()]
  for name, file in inputs.items():
    if file is not None and files.user_path(name, file) in written:
      raise errors.UserError(
        f"{errors.option(name)}={file} would be overwritten by a table of "
        "results. Rename it."
      )
  folder_lib.refuse_foreign(folder, [file for file in written if file.exists()])


def results(run: run_lib.Run) -> Results:
  """Returns a run's results with all its tables, and writes nothing."""
  found = {"tasks": run.by_task, "paired": run.paired}
  found |= matched_controls.tables(run)
  for probe in registry.load_all().values():
    own = probe.tables(run)
    if undeclared := own.keys() - set(probe.table_names):
      raise ValueError(f"Add {undeclared} to {probe.__name__}.table_names.")
    found |= own
  return dataclasses.replace(run.results, tables=found)


def publish(record: store.Record) -> Results:
  """Replaces a run folder's report and its tables."""
  run = run_lib.Run(record)
  found = results(run)
  content = _run_report(run, found)
  page.publish(record.folder, provenance.title(run), content)
  return dataclasses.replace(
    found, findings=tuple(map(str, content.findings)), shown=content.tables
  )


def publish_data(path: pathlib.Path) -> page.Content:
  """Replaces the report and the tables of a study on a dataset."""
  data_sections.write_tables(path)
  content = _data_report(path)
  page.publish(
    path, f"What moves the actions on recorded data ({path.name})", content
  )
  return content


def rebuild(
  sources: Sequence[pathlib.Path],
  target: pathlib.Path,
  labels: pathlib.Path | None = None,
) -> list[str]:
  """Writes the report on some folders, and returns its findings.

  Args:
    sources: Folders of any kind. Several are set side by side.
    target: Where to write.
    labels: The user's own faithful and biased predicates.
  """
  names = _distinct_names(sources)
  contents: list[page.Content] = []
  runs: dict[str, run_lib.Run] = {}
  for number, (name, source) in enumerate(zip(names, sources, strict=True), 1):
    prefix = f"run{number}_" if len(sources) > 1 else ""
    if (kind := folder_lib.kind_of(source)) == folder_lib.RUN:
      record = store.read(source)
      if labels is not None:
        suites = record.manifest.suites
        record.manifest.labels = goal_labels.read(labels, suites)
      run = runs[name] = run_lib.Run(record, report_dir=target, prefix=prefix)
      if source == target:
        tables.publish(run.results)
      content = _run_report(run, results(run))
    else:
      content = _folder_report(source, kind)
    contents.append(_among_others(content, name, prefix) if prefix else content)
  if labels is not None and not runs:
    raise errors.UserError(
      f"{errors.option('labels')} needs a folder of counterfactual episodes."
    )
  if len(runs) > 1:
    contents.insert(0, _comparison_report(runs, target))
  if len(contents) > 1:
    title = f"{wording.listed(names)}, side by side"
    content = page.Content(
      sections=[section for one in contents for section in one.sections],
      notes=[note for one in contents for note in one.notes],
      introduction=[text for one in contents for text in one.introduction],
    )
  elif runs:
    title = provenance.title(runs[names[0]])
  else:
    title = (
      f"{content.sections[-1].stage or content.sections[0].title} ({names[0]})"
      if content.sections
      else names[0]
    )
  page.publish(target, title, content)
  return list(map(str, content.findings))


def compare_runs(
  sources: Sequence[pathlib.Path], target: pathlib.Path
) -> page.Content:
  """Tests run folders against each other, and writes only that report."""
  runs = {}
  for name, source in zip(_distinct_names(sources), sources, strict=True):
    if folder_lib.kind_of(source) != folder_lib.RUN:
      raise errors.UserError(f"{source} holds no episodes to compare.")
    runs[name] = run_lib.Run(store.read(source))
  comparison = model_comparison.compare(runs)
  if comparison.tables[model_comparison.RATES].empty:
    raise errors.UserError(
      f"There is nothing to compare. {' '.join(comparison.notes)} Run the same "
      "suite and conditions with each checkpoint."
    )
  with (
    report_folder.claimed(target),
    report_folder.replacing(target) as scratch,
  ):
    content = _comparison_report(runs, scratch)
    notes = [
      f"{name}: {note}"
      for name, run in runs.items()
      for note in run.results.notes
    ]
    content = content._replace(notes=[*content.notes, *notes])
    page.publish(scratch, " against ".join(runs), content)
  return content


def merge_runs(
  sources: Sequence[pathlib.Path], target: pathlib.Path
) -> Results:
  """Adds run folders, with their subfolders, to another, and reports on it."""
  for source in sources:
    if folder_lib.kind_of(source) != folder_lib.RUN:
      raise errors.UserError(f"{source} holds no episodes to merge.")
  refuse_overwriting(target)
  records = [store.read(source) for source in sources]
  earlier = [store.read(source / store.EARLIER) for source in sources]
  with store.writing(target) as writer:
    merging.merge(records, writer)
    tables.publish(tables.results(writer))
    if any(record.entries for record in earlier):
      with store.writing(target / store.EARLIER) as earlier_writer:
        merging.merge(earlier, earlier_writer)
        tables.publish(tables.results(earlier_writer))
    for name in _subfolders():  # One shard makes each whole, so take the first.
      candidates = [folder / name for folder in (target, *sources)]
      if found := next(filter(pathlib.Path.is_dir, candidates), None):
        merging.copy_missing(found, target / name)
    return publish(writer)


def _subfolders() -> list[str]:
  """Returns the folders that probes may have inside a trace's."""
  probes = registry.load_all()
  return [name for name, probe in probes.items() if probe.has_own_folder]


def _folder_report(path: pathlib.Path, kind: str) -> page.Content:
  if kind == data_folder.KIND:
    return _data_report(path)
  # The name comes from a file, so it is only looked up, and never imported.
  if kind not in _subfolders():
    raise errors.UserError(
      f"{path} is a {kind} folder, which this release cannot read. Upgrade "
      "vlatrace-jax."
    )
  return registry.load(kind).folder_report(path)


def _data_report(path: pathlib.Path) -> page.Content:
  """Returns the report on a study of a dataset, with its probes' subfolders."""
  own = data_sections.content(path)
  others = [
    registry.load(name).folder_report(path / name)
    for name in _subfolders()
    if folder_lib.is_ours(path / name)
  ]
  theirs = [section for other in others for section in other.sections]
  return page.Content(
    sections=[*own.sections[:-1], *theirs, *own.sections[-1:]],
    notes=[note for content in (own, *others) for note in content.notes],
  )


def _comparison_report(
  runs: Mapping[str, run_lib.Run], target: pathlib.Path
) -> page.Content:
  """Writes the tests between some runs, and returns their sections."""
  comparison = model_comparison.compare(runs)
  for name, table in comparison.tables.items():
    lists.write(target / f"{name}.csv", table)
  models = [
    f"{name} ran {provenance.checkpoint(run)}" for name, run in runs.items()
  ]
  return page.Content(
    sections=[
      *model_comparison.sections(runs, comparison),
      provenance.side_by_side(runs),
    ],
    notes=comparison.notes,
    introduction=[
      f"Of the runs compared here, {wording.listed(models)}. "
      f"{provenance.CONDITIONS}"
    ],
  )


def _run_report(run: run_lib.Run, found: Results) -> page.Content:
  """Writes a run's tables, and returns its sections and notes."""
  for name, table in found.tables.items():
    lists.write(run.report_dir / f"{run.prefix}{name}.csv", table)
  sections: list[page.Section] = []
  notes = list(found.notes)
  for name, probe in registry.load_all().items():
    subfolder = run.record.folder / name
    if probe.has_own_folder and folder_lib.is_ours(subfolder):
      content = probe.folder_report(subfolder)
      if content.sections:  # Its notes limit only its own results.
        first, *others = content.sections
        blocks = [*content.notes, *first.blocks]
        sections += [dataclasses.replace(first, blocks=blocks), *others]
      else:
        notes += content.notes
    sections += probe.sections(run, found.tables)
  sections += _other_interventions(run)
  sections += matched_controls.sections(run, found.tables)
  sections += _effects_left_out(run, sections)
  order = {stage: place for place, stage in enumerate(page.STAGES)}
  sections.sort(key=lambda section: order.get(section.stage, len(order)))
  sections += explorer.sections(run)
  sections += published.sections(run, found.tables)
  sections += _videos(run)
  sections += provenance.sections(run)
  return page.Content(
    sections, notes, provenance.introduction(run), pathways.diagram(run)
  )


def _effects_left_out(
  run: run_lib.Run, sections: Sequence[page.Section]
) -> list[page.Section]:
  """Returns a section on the decided effects that no probe's findings name."""
  named = {
    cell
    for section in sections
    for finding in section.findings
    if isinstance(finding, page.Finding)
    for cell in finding.cells
  }
  labels = [
    label
    for (label, suite), row in run.drops.items()
    if row.decided and (label, suite) not in named
  ]
  if not labels:
    return []
  return [
    comparisons.section(
      run,
      list(dict.fromkeys(labels)),
      name="further_effects",
      title="Further clear effects",
      caption="Success, its 95% interval and the counts.",
    )
  ]


def _other_interventions(run: run_lib.Run) -> list[page.Section]:
  """Returns a section on the kinds of intervention that no probe shows."""
  probes = registry.load_all().values()
  shown = {kind for probe in probes for kind in probe.kinds}
  shown.add(matched_control.TERM)
  kinds = {
    kind for label in run.all_labels for kind in labels_lib.kinds_in(label)
  }
  labels = run.labels(*(kinds - shown), windowed=False)
  if not labels:
    return []
  return [
    comparisons.section(
      run,
      labels,
      name="interventions",
      title="Other interventions",
      caption="Success, its 95% interval and the counts.",
    )
  ]


def _videos(run: run_lib.Run) -> list[page.Section]:
  found = {
    file.stem: file
    for file in sorted((run.record.folder / videos.FOLDER).glob("[!.]*.mp4"))
    if not file.stem.endswith(".overlay")  # Those have a section of their own.
  }
  return [page.Section("Videos", [page.Videos(found)])] if found else []


def _distinct_names(sources: Sequence[pathlib.Path]) -> list[str]:
  """Returns as much of each path's end as tells them apart."""
  for count in range(1, max(len(source.parts) for source in sources) + 1):
    names = ["/".join(source.parts[-count:]) for source in sources]
    if len(set(names)) == len(names):
      return names
  raise errors.UserError("Name each folder once.")


def _among_others(
  content: page.Content, name: str, prefix: str
) -> page.Content:
  """Marks one folder's part of a report on several with the folder's name."""

  def renamed(block: page.Block) -> page.Block:
    if isinstance(block, page.Figure | page.Table):
      return dataclasses.replace(block, name=prefix + block.name)
    return block

  sections = [
    dataclasses.replace(
      section,
      title=f"{section.title} ({name})",
      blocks=list(map(renamed, section.blocks)),
      findings=[
        page.Finding(
          f"{name}. {finding}", prefix + getattr(finding, "evidence", "")
        )
        for finding in section.findings
      ],
      stage=name,
    )
    for section in content.sections
  ]
  if content.diagram:
    sections.insert(
      0,
      page.Section(
        f"Pathways ({name})", [renamed(content.diagram)], stage=name
      ),
    )
  return page.Content(sections, [f"{name}: {note}" for note in content.notes])
