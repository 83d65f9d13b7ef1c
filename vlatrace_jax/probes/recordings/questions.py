"""The conditions that ask which inputs a policy uses, and at which layers."""

from collections.abc import Callable, Mapping, Sequence
import functools

from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import tokens
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import conditions as conditions_lib
from vlatrace_jax.interventions import labels
from vlatrace_jax.probes.recordings import changes
from vlatrace_jax.probes.recordings import folder
from vlatrace_jax.probes.recordings import study as study_lib
from vlatrace_jax.runtime import recording
from vlatrace_jax.system import files
from vlatrace_jax.system import lists

# What a probe will do, once all of a trace's probes have been checked.
Work = Callable[[], None]

_NEEDS_A_SIMULATOR = (
  base.Need.INSTANCE_MASKS,
  base.Need.EDITABLE_TASK,
  base.Need.SECOND_POLICY,
  base.Need.GRASPS,
)
_UNRELATED = "Water the plant on the windowsill"
_EDIT_COLUMNS = {"id": (), "original": (), "instruction": ()}


def inputs(opened: study_lib.DataStudy) -> Work:
  """Blanks, swaps and occludes each camera, and swaps the state."""
  comparisons = []
  for camera, name in opened.sample.cameras.items():
    comparisons += [
      opened.comparison(
        opened.swap(cameras=(camera,)),
        label=folder.SWAP_CAMERA.format(name),
        group=folder.CAMERAS,
        title=f"{name} from another episode",
      ),
      opened.comparison(
        changes.BlackCamera(camera),
        label=f"black_camera={name}",
        group=folder.CAMERAS,
        title=f"{name} black",
      ),
    ]
  comparisons += [
    opened.comparison(
      opened.swap(state=True),
      label=folder.SWAP_STATE,
      group=folder.STATE,
      title="the state from another episode",
    ),
    opened.comparison(
      opened.swap(cameras=opened.description.cameras, instruction=True),
      label=folder.KEEP_STATE,
      group=folder.STATE,
      title="all but the state from another episode",
    ),
  ]
  opened.verify(comparisons)

  def work() -> None:
    opened.compare(comparisons)
    opened.occlude()

  return work


def instructions(opened: study_lib.DataStudy) -> Work:
  """Swaps, removes and rewords the instruction."""
  recorded = opened.sample.dataset.instructions
  edits: dict[tuple[str, str], Mapping[str, str]] = {}
  if len(recorded) > 1:
    edits[folder.SWAP_INSTRUCTION, "another task's instruction"] = dict(
      zip(recorded, [*recorded[1:], recorded[0]], strict=True)
    )
  edits[folder.UNRELATED_INSTRUCTION, f"“{_UNRELATED}”"] = dict.fromkeys(
    recorded, _UNRELATED
  )
  edits["reversed_words", "the words in reverse order"] = {
    text: " ".join(reversed(text.split())) for text in recorded
  }
  edits["polite", "“Could you please …”"] = {
    text: f"Could you please {text[:1].lower()}{text[1:]}" for text in recorded
  }
  if opened.study.edits is not None:
    for name, own in _read_edits(opened.study.edits, recorded).items():
      edits[f"edit={name}", f"your edit {name}"] = own
  comparisons = []
  for (label, title), texts in edits.items():
    rows = [
      row
      for row, frame in enumerate(opened.sample.frames)
      if frame.instruction in texts
    ]
    if not rows:
      raise errors.UserError(
        f"None of the {len(opened.sample.frames)} frames has an instruction "
        f"that {label} changes. Raise {errors.option('sample_count')}."
      )
    comparisons.append(
      opened.comparison(
        changes.NewInstruction(texts),
        label=label,
        group=folder.INSTRUCTION,
        title=title,
        rows=rows,
      )
    )
  comparisons.append(
    opened.comparison(
      "vision_only",
      label="vision_only",
      group=folder.INSTRUCTION,
      title="no instruction",
    )
  )
  opened.verify(comparisons)
  return functools.partial(opened.compare, comparisons)


def perturbations(opened: study_lib.DataStudy, specs: Sequence[str]) -> Work:
  """Perturbs the images or the instruction."""
  refuse_simulated(specs)
  comparisons = [
    opened.comparison(
      label, label=label, group=folder.PERTURBATIONS, title=label
    )
    for label in specs
  ]
  opened.verify(comparisons)
  return functools.partial(opened.compare, comparisons)


def other_instruction(opened: study_lib.DataStudy) -> base.Intervention:
  """Returns what gives the next task's instruction, or an unrelated one."""
  recorded = opened.sample.dataset.instructions
  others = [*recorded[1:], recorded[0]] if len(recorded) > 1 else [_UNRELATED]
  return changes.NewInstruction(dict(zip(recorded, others, strict=True)))


def knockouts(
  opened: study_lib.DataStudy, conditions: Sequence[conditions_lib.Condition]
) -> Work:
  """Compares some conditions, and the knockout of each camera alone."""
  stack, rows = opened.description.stack, range(len(opened.sample.frames))
  comparisons = [
    study_lib.Comparison(
      label=condition.label,
      group=folder.KNOCKOUTS,
      title=condition.label,
      condition=condition,
      rows=rows,
    )
    for condition in conditions
    if condition.label != "baseline"
  ]
  roles = tokens.camera_roles(opened.description.cameras)
  for role, (camera, name) in zip(
    roles, opened.sample.cameras.items(), strict=True
  ):
    if any((query, role) in stack.edges for query in stack.action_queries):
      if camera not in tokens.OF_CAMERA:
        camera = knockout_lib.role_name(role, stack)
      label = f"action:{camera}"
      comparisons.append(
        opened.comparison(
          label,
          label=label,
          group=folder.KNOCKOUTS,
          title=f"{label}, which hides {name} from the actions",
        )
      )
  opened.verify(comparisons)
  return functools.partial(opened.compare, comparisons)


def attention(
  opened: study_lib.DataStudy, request: recording.Attention
) -> Work:
  """Records where the action queries look."""
  # Every camera is shown, so the one that a sweep's report shows is moot.
  settings = recording.Attention(
    layers=request.layers,
    heads=request.heads,
    denoising_steps=request.denoising_steps,
    camera=opened.description.cameras[0],
  ).resolve(opened.description)
  opened.verify([], attention=True)
  return functools.partial(opened.record_attention, settings)


def refuse_simulated(specs: Sequence[labels.Spec]) -> None:
  """Refuses conditions that a recording cannot give."""
  labels.refuse_needs(specs, _NEEDS_A_SIMULATOR, "run on a dataset")


def _read_edits(
  path: files.PathLike, recorded: Sequence[str]
) -> dict[str, dict[str, str]]:
  """Returns each edit's new text for the instructions that it changes."""
  by_tidied = {" ".join(text.split()): text for text in recorded}
  file = files.user_path("edits", path)
  edits: dict[str, dict[str, str]] = {}
  for row in lists.read(file, _EDIT_COLUMNS, [["id"], ["instruction"]]):
    name, original = row.text("id"), row.text("original")
    if not name or not row.text("instruction"):
      raise row.error("an edit needs both an id and an instruction.")
    if original and original not in by_tidied:
      unknown = errors.unknown("original instruction", original, by_tidied)
      raise row.error(str(unknown))
    texts = edits.setdefault(name, {})
    for text in [by_tidied[original]] if original else recorded:
      if text in texts:
        raise row.error(f"{name} changes {text!r} twice. Keep one of the rows.")
      texts[text] = row.text("instruction")
  return edits
