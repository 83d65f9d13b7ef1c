"""The images and texts that every checkpoint of a study is shown."""

import collections
from collections.abc import Callable, Iterable, Sequence
import contextlib
import dataclasses
import functools
import hashlib

import numpy as np
from scipy import sparse

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax.datasets import dataset as dataset_lib
from vlatrace_jax.system import limits

USUAL_COUNT = 200
# The paper's neutral prompts.
OF_CAPTION, OF_INSTRUCTION = "A photo of {}", "A photo of a robot {}"


@dataclasses.dataclass(frozen=True)
class Sample:
  """One image and its prompt.

  Attributes:
    id: Its name in banks.
    prompt: The whole text.
    group: Samples of one group are resampled together.
    image_digest: Changes whenever the image does.
    image: Returns it, as RGB bytes `[height, width, 3]`.
  """

  id: str
  prompt: str
  group: str
  image_digest: str
  image: Callable[[], np.ndarray]

  @property
  def digest(self) -> str:
    """Changes whenever what a model is shown does."""
    return digest(f"{self.image_digest} {self.prompt}".encode())


@dataclasses.dataclass(frozen=True)
class Choice:
  """Which of a source's samples to take.

  Attributes:
    count: How many at most; by default all of a list, else `USUAL_COUNT`.
    seed: Decides which.
    template: Replaces the paper's prompts. `{}` stands for the text.
  """

  count: int | None = None
  seed: int = 0
  template: str | None = None

  def __post_init__(self) -> None:
    if self.count is not None:
      limits.check("sample_count", self.count)
    errors.check_count("seed", self.seed, least=0, most=2**32 - 1)
    if self.template is not None and "{}" not in self.template:
      raise errors.UserError(
        f"--template={self.template} lacks {{}}, which stands for each text."
      )

  def prompt(self, usual: str, text: str) -> str:
    """Returns a text in its template."""
    return (self.template or usual).replace("{}", text)

  def shuffled(self, names: Iterable[str]) -> list[str]:
    """Orders names by the seed alone, so that a larger count only adds."""
    return sorted(
      names, key=lambda name: digest(f"{self.seed} {name}".encode())
    )

  def across(self, groups: Sequence[str]) -> tuple[list[str], int]:
    """Returns which groups to take from, and how many from each."""
    count = self.count or USUAL_COUNT
    return self.shuffled(groups)[:count], max(1, count // len(groups))


def digest(content: bytes) -> str:
  """Returns a short digest."""
  return hashlib.sha256(content).hexdigest()[:16]


def grouped(samples: Sequence[Sample]) -> list[Sample]:
  """Makes a group of all samples that a shared prompt or image connects."""
  # Images and prompts are a graph's nodes, and each sample is an edge.
  keys = [f"image {sample.image_digest}" for sample in samples]
  keys += [sample.prompt.lower() for sample in samples]
  ends = np.unique(keys, return_inverse=True)[1].reshape(2, -1)
  links = sparse.coo_array((np.ones(len(samples)), ends), (len(keys),) * 2)
  numbers = sparse.csgraph.connected_components(links)[1][ends[0]]
  names: dict[int, str] = {}
  for number, sample in zip(numbers, samples, strict=True):
    names[number] = min(names.get(number, sample.id), sample.id)
  return [
    dataclasses.replace(sample, group=names[number])
    for number, sample in zip(numbers, samples, strict=True)
  ]


def thinned(samples: Sequence[Sample], choice: Choice) -> list[Sample]:
  """Takes `choice.count` samples, from each group in turn."""
  by_id = {sample.id: sample for sample in samples}
  taken: collections.Counter[str] = collections.Counter()
  turns = {}
  for name in choice.shuffled(by_id):
    turns[name] = taken[by_id[name].group]
    taken[by_id[name].group] += 1
  chosen = sorted(turns, key=turns.__getitem__)[: choice.count]
  return [by_id[name] for name in chosen]


def recorded(dataset: dataset_lib.Dataset, choice: Choice) -> list[Sample]:
  """Draws frames from anywhere in a dataset that has one camera."""
  count = min(choice.count or USUAL_COUNT, len(dataset))
  samples = []
  for frame in dataset.read(dataset.choose(count, choice.seed)):
    (image,) = frame.images.values()
    samples.append(
      Sample(
        id=f"episode{frame.episode}/step{frame.step}",
        prompt=choice.prompt(OF_INSTRUCTION, frame.instruction or ""),
        group=f"episode{frame.episode}",
        image_digest=digest(image.tobytes()),
        image=functools.partial(np.asarray, image),
      )
    )
  return samples


def rendered(suites: Sequence[env.Suite], choice: Choice) -> list[Sample]:
  """Takes the main camera's first image of episodes, equally of each task."""
  tasks = {
    f"{suite.name}/{task}": (suite, task)
    for suite in suites
    for task in range(len(suite.tasks))
  }
  groups, trials = choice.across(list(tasks))

  # A task is rendered only once one of its images is needed, and then whole.
  @functools.lru_cache(maxsize=1)
  def render_task(group: str) -> np.ndarray:
    suite, task = tasks[group]
    return _first_images(suite, task, trials)

  def render(group: str, trial: int) -> np.ndarray:
    return render_task(group)[trial]

  samples = []
  for group in groups:
    suite, task = tasks[group]
    suite.check_ready([task], ["main"])
    errors.check_count(
      f"For {group}, sample_count / tasks", trials, most=suite.trials(task)
    )
    samples += [
      Sample(
        id=f"{group}/{trial}",
        prompt=choice.prompt(OF_INSTRUCTION, suite.tasks[task].instruction),
        group=group,
        image_digest=suite.fingerprint(task, trial),
        image=functools.partial(render, group, trial),
      )
      for trial in range(trials)
    ]
  return samples


def _first_images(suite: env.Suite, task: int, trials: int) -> np.ndarray:
  environment = suite.open([task], physics="mujoco", slots=trials)
  with contextlib.closing(environment):
    for trial in range(trials):
      environment.reset(trial, task, trial)
    return environment.observe(range(trials), ["main"]).images[:, 0]
