"""CKA between checkpoints, from a command's options to `analysis.run`."""

from collections.abc import Sequence
import dataclasses
import os
import pathlib
from typing import Any

from vlatrace_jax import env
from vlatrace_jax import envs
from vlatrace_jax import errors
from vlatrace_jax import models
from vlatrace_jax.datasets import dataset as dataset_lib
from vlatrace_jax.envs.libero import catalog as libero_catalog
from vlatrace_jax.envs.tabletop import catalog as tabletop_catalog
from vlatrace_jax.models import opening as models_opening
from vlatrace_jax.models import released
from vlatrace_jax.models.tiny import folder as tiny_folder
from vlatrace_jax.plugins import factories
from vlatrace_jax.probes import base
from vlatrace_jax.probes.attention import probe as attention_probe
from vlatrace_jax.probes.recordings import questions
from vlatrace_jax.probes.recordings import study as data_study
from vlatrace_jax.probes.representations import analysis
from vlatrace_jax.probes.representations import checkpoint_list
from vlatrace_jax.probes.representations import folder as folder_lib
from vlatrace_jax.probes.representations import sample_files
from vlatrace_jax.probes.representations import samples as samples_lib
from vlatrace_jax.probes.representations import sections
from vlatrace_jax.probes.representations import suite_samples
from vlatrace_jax.report import page
from vlatrace_jax.runs import job
from vlatrace_jax.runs import opening
from vlatrace_jax.system import files
from vlatrace_jax.system import limits

# As a source of samples, it stands for the small models' four suites.
_TABLETOP = "tabletop"
_SUITES = (_TABLETOP, *tabletop_catalog.SUITES, *libero_catalog.MAX_STEPS)
_DATA = "data"  # The name of a dataset's samples.


@dataclasses.dataclass(frozen=True)
class Options:
  """The flags of `vlatrace cka`, which `docs/representations.md` explains."""

  checkpoint: Sequence[files.PathLike]
  samples: Sequence[files.PathLike] | None
  output_dir: files.PathLike
  labels: Sequence[str] | None = None
  anchor: str | None = None
  sample_count: int | None = None
  template: str | None = None
  image_dir: files.PathLike | None = None
  seed: int = 0
  batch_size: int | None = None
  dtype: str | None = None
  tokenizer: files.PathLike | None = None
  base_checkpoint: files.PathLike | None = None
  libero_root: files.PathLike | None = None
  robosuite_root: files.PathLike | None = None
  frames: str | None = None
  data: files.PathLike | None = None
  data_cameras: Sequence[str] | None = None
  controls: bool = False

  def __post_init__(self) -> None:
    for name in ("checkpoint", "samples", "labels"):
      value = _plain(getattr(self, name))
      if isinstance(value, str) or value == []:
        raise errors.UserError(f"{name}={value!r} is not a list of values.")
    if self.data_cameras is not None and (
      self.data is None or len(self.data_cameras) != 1
    ):
      raise errors.UserError(
        f"CKA shows a model one image, so {errors.option('data_cameras')} must "
        f"name one camera of {errors.option('data')}."
      )
    errors.check_switch("controls", self.controls)
    if self.batch_size is not None:
      limits.check("batch_size", self.batch_size)
    _ = self.choice  # A trace refuses a bad one before it starts.
    if self.frames not in (None, *suite_samples.KINDS):
      raise errors.unknown(
        errors.option("frames"), self.frames, suite_samples.KINDS
      )

  @property
  def choice(self) -> samples_lib.Choice:
    """Which of each source's samples are taken."""
    return samples_lib.Choice(
      count=self.sample_count, seed=self.seed, template=self.template
    )


@dataclasses.dataclass(frozen=True)
class Representations(base.Probe):
  """Compares checkpoints' representations, as a trace's first stage.

  Attributes:
    stages: The checkpoints. By default a built-in model's three, and otherwise
      `earlier_checkpoint` and the study's own.
    earlier_checkpoint: As for attention localization.
    samples: Their sources. By default the study's suites.
    sample_count: How many from each.
    frames: Which frames of a suite: `rollouts` or `first`.
    controls: Whether to add an untrained network.
  """

  stages: Sequence[str] = ()
  earlier_checkpoint: str | None = None
  samples: Sequence[str] = ()
  sample_count: int | None = None
  frames: str | None = None
  controls: bool = False

  has_own_folder = True

  def for_trace(self, traced: opening.OpenedStudy) -> opening.OpenedStudy:
    """See `base.Probe`."""
    self._options(traced)  # Raises if it does not fit.
    return traced

  def other_rollouts(self, opened: opening.OpenedStudy) -> list[int]:
    """See `base.Probe`."""
    options = self._options(opened)
    sampler = suite_samples.Sampler(
      folder=opened.study.folder,
      choice=options.choice,
      kind=options.frames,
      open_policy=lambda: opened.policy,
      max_steps=opened.study.max_steps,
    )
    return [
      steps
      for source in options.samples or ()
      if source in _SUITES
      for steps in sampler.rollouts_to_run(
        str(source), *_suites(source, options)
      )
    ]

  def run(
    self,
    opened: opening.OpenedStudy,
    sweeps: Sequence[opening.OpenedStudy],
    report: job.Report | None,
  ) -> None:
    """See `base.Probe`."""
    compare(
      self._options(opened),
      policy=opened.policy,
      max_steps=opened.study.max_steps,
    )

  def plan_on_data(self, opened: data_study.DataStudy) -> questions.Work:
    """See `base.Probe`."""
    study = opened.study
    options = Options(
      checkpoint=self._checkpoints(study.checkpoint, opened.policy),
      samples=self.samples or None,
      data=opened.sample.dataset.address,
      data_cameras=list(opened.sample.cameras.values())[:1],
      output_dir=study.folder / "cka",
      sample_count=self.sample_count,
      controls=self.controls,
      seed=study.seed,
      dtype=study.checkpoint_options.get("dtype"),
      tokenizer=study.checkpoint_options.get("tokenizer"),
    )

    def work() -> None:
      opened.release()  # CKA opens each checkpoint itself.
      compare(options)

    return work

  @classmethod
  def folder_report(cls, path: pathlib.Path) -> page.Content:
    """See `base.Probe`."""
    return sections.stored(path)

  def _options(self, opened: opening.OpenedStudy) -> Options:
    study = opened.study
    samples = self.samples
    if not samples:
      if any(map(factories.is_factory, study.suites)):
        raise base.NotApplicableError(
          f"it needs {errors.option('samples')} for a suite of your own"
        )
      is_tabletop = opening.is_tabletop_model(study.checkpoint)
      samples = [_TABLETOP] if is_tabletop else study.suites
    return Options(
      checkpoint=self._checkpoints(study.checkpoint, opened.policy),
      samples=samples,
      output_dir=study.output_dir,
      sample_count=self.sample_count,
      controls=self.controls,
      frames=self.frames,
      seed=study.seed,
      dtype=study.checkpoint_options.get("dtype"),
      tokenizer=study.checkpoint_options.get("tokenizer"),
      libero_root=study.suite_options.get("libero_root"),
      robosuite_root=study.suite_options.get("robosuite_root"),
    )

  def _checkpoints(self, checkpoint: str | None, policy: Any) -> Sequence[str]:
    name = checkpoint or models.DEFAULT
    if self.stages or name in tiny_folder.BUILT_IN:
      return self.stages or [name]
    if released.SUITE in os.fspath(released.address(name)):
      raise base.NotApplicableError(
        f"it needs {errors.option('stages')}, as each suite has a model"
      )
    if not hasattr(policy, "prepare_probe"):
      raise base.NotApplicableError("the policy is no `policy.Encoder`")
    earlier = attention_probe.earlier_checkpoint(name, self.earlier_checkpoint)
    return [earlier, name] if earlier else [name]


def compare(
  options: Options, *, policy: Any = None, max_steps: int | None = None
) -> analysis.Results:
  """Finds the checkpoints and samples that options name, and compares them.

  Args:
    options: What to compare.
    policy: The one whose rollouts give a suite's frames. By default the last
      checkpoint.
    max_steps: When those rollouts end, if not at the suite's limit.

  Returns:
    The results.
  """
  choice = options.choice
  path = files.user_path("output_dir", options.output_dir)
  files.check_folder("output_dir", path)
  checkpoints = checkpoint_list.find(
    options.checkpoint,
    labels=options.labels,
    known=folder_lib.Folder(path).manifest["checkpoints"],
    typed={
      "dtype": options.dtype,
      "tokenizer": options.tokenizer,
      "base_checkpoint": options.base_checkpoint,
    },
  )
  anchor = _anchor(options.anchor, checkpoints)
  baselines = []
  if options.controls:
    baselines.append(checkpoint_list.untrained_like(checkpoints, options.seed))
  sampler = suite_samples.Sampler(
    folder=path,
    choice=choice,
    kind=options.frames,
    open_policy=lambda: policy or _open_to_act(checkpoints, options),
    max_steps=max_steps,
  )
  sets: dict[str, Sequence[samples_lib.Sample]] = {}
  if options.data is not None:
    sets[_DATA] = _from_dataset(options.data, options, sampler.notes)
  for source in _sources(options, checkpoints):
    name, samples = _read_samples(source, sampler, options)
    if name in sets:
      raise errors.UserError(
        f"Two of {errors.option('samples')} are called {name}. Rename one."
      )
    sets[name] = samples
  return analysis.run(
    path,
    [*baselines, *checkpoints],
    sets or {"banks": []},
    anchor=anchor,
    seed=options.seed,
    batch_size=options.batch_size,
    flags={name: _plain(value) for name, value in vars(options).items()},
    sample_notes=sampler.notes,
  )


def _open_to_act(
  checkpoints: Sequence[folder_lib.Checkpoint], options: Options
) -> Any:
  """Opens the last checkpoint with its recipe and statistics."""
  last = checkpoints[-1]
  if any(checkpoint.is_bank for checkpoint in checkpoints):
    raise errors.UserError("A bank was not shown the frames of new rollouts.")
  # A training step's address may come from the manifest, so is never imported.
  if last.open is None or (last.run and factories.is_factory(last.address)):
    raise errors.UserError(f"{last.label} is deleted.")
  names = ("dtype", "tokenizer", "base_checkpoint")
  typed = {name: getattr(options, name) for name in names}
  return models_opening.open_policy(last.address, typed, shared=True)


def _anchor(
  given: str | None, checkpoints: Sequence[folder_lib.Checkpoint]
) -> str:
  """Returns the label that a label or a step's number stands for."""
  labels = [checkpoint.label for checkpoint in checkpoints]
  if given is None:
    return labels[0]
  for label in (f"step {given}", given):
    if label in labels:
      return label
  raise errors.unknown(errors.option("anchor"), given, labels)


def _sources(
  options: Options, checkpoints: Sequence[folder_lib.Checkpoint]
) -> Sequence[files.PathLike]:
  is_bank = [checkpoint.is_bank for checkpoint in checkpoints]
  if options.samples is not None:
    if len(options.samples) > 1 and any(is_bank):
      raise errors.UserError("A bank holds one set of samples; name only that.")
    return options.samples
  if all(is_bank) or options.data is not None:
    return []
  if all(map(checkpoint_list.is_small, checkpoints)):
    return [_TABLETOP]
  raise errors.UserError(
    f"{errors.option('samples')} is required. Name a suite to render, a folder "
    "of LIBERO's .hdf5 demonstrations, COCO's captions file, or a CSV or JSONL "
    "list of images and texts."
  )


def _from_dataset(
  data: files.PathLike, options: Options, notes: list[str]
) -> list[samples_lib.Sample]:
  """Returns a dataset's samples, and adds what a reader must know of them."""
  dataset = dataset_lib.Dataset(data, option="data")
  (camera,) = options.data_cameras or dataset.robot.cameras[:1]
  notes.append(f"CKA's samples are frames of the camera {camera}.")
  if len(dataset.instructions) == 1:
    notes.append(
      "The dataset has one instruction, so text states differ only by what "
      "they read from the image. That can inflate vision–text CKA."
    )
  return samples_lib.recorded(dataset.with_cameras([camera]), options.choice)


def _read_samples(
  source: files.PathLike, sampler: suite_samples.Sampler, options: Options
) -> tuple[str, list[samples_lib.Sample]]:
  """Returns a source's name and its samples."""
  path = files.user_path("samples", source)
  if source in _SUITES:
    if path.exists():
      raise errors.UserError(
        f"{errors.option('samples')}={source} is both a suite and a path here. "
        f"Write ./{source} for the path, or run from another folder."
      )
    return str(source), sampler.take(str(source), *_suites(source, options))
  if not path.exists():
    unknown = errors.unknown(
      errors.option("samples"), os.fspath(source), _SUITES
    )
    raise errors.UserError(f"{unknown} Or name a file or folder that exists.")
  image_dir = None
  if options.image_dir is not None:
    image_dir = files.user_path("image_dir", options.image_dir)
  samples = sample_files.read(
    path, sampler.choice, image_dir, libero_catalog.instruction
  )
  return folder_lib.Folder(sampler.folder).name_of_set(path), samples


def _suites(
  source: files.PathLike, options: Options
) -> tuple[list[env.Suite], str]:
  """Opens one of `_SUITES`, and says which of its frames are usual."""
  names = tabletop_catalog.FINE_TUNING if source == _TABLETOP else [source]
  suites: list[env.Suite] = [
    envs.load(
      name,
      libero_root=options.libero_root,
      robosuite_root=options.robosuite_root,
    )
    for name in names
  ]
  # The paper has no tabletop, whose starts differ widely anyway.
  is_libero = source in libero_catalog.MAX_STEPS
  return suites, suite_samples.ROLLOUTS if is_libero else suite_samples.FIRST


def _plain(value: Any) -> Any:
  """Returns an option as JSON's types."""
  if isinstance(value, list | tuple):
    return [_plain(item) for item in value]
  return os.fspath(value) if isinstance(value, os.PathLike) else value
