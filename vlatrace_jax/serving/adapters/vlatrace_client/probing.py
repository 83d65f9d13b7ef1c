"""What our class for each benchmark adds to vla-eval's."""

from __future__ import annotations

from typing import Any

import numpy as np

ROBOT = ("arm", "mount", "gripper")


class Probing:
  """Goes before one of vla-eval's benchmarks, in a class's bases.

  Such a class says which of vla-eval's tasks a start is, and draws masks.
  """

  def __init__(
    self, starts: str, condition: str, send_masks: bool = False, **others: Any
  ):
    """Takes starts such as `0:0 0:1`, each a task and a trial."""
    self._starts = [
      tuple(map(int, start.split(":"))) for start in starts.split()
    ]
    self._condition, self._send_masks = condition, send_masks
    self._queued = 0
    super().__init__(**others)

  @property
  def _stock(self) -> Any:
    return super()

  def stock_tasks(self) -> list[dict]:
    """Returns the stock class's tasks."""
    return self._stock.get_tasks()

  def pick(self, tasks: list[dict], task: int, trial: int) -> dict:
    """Returns one of the stock class's tasks."""
    raise NotImplementedError

  def draw_masks(self, raw: Any, cameras: dict[str, Any]) -> dict[str, Any]:
    """Returns `masks`, `instances` and `targets`, for the images given."""
    raise NotImplementedError

  def get_tasks(self) -> list[dict]:
    """Returns a task for each start. Run each once."""
    tasks = self.stock_tasks()
    return [
      {
        **self.pick(tasks, task, trial),
        "trial": trial,
        "condition": self._condition,
      }
      for task, trial in self._starts
    ]

  def reset(self, task: dict) -> Any:
    """Begins an episode."""
    self._queued = 0
    # The runner has numbered it 0, and sends this same dictionary on.
    task["episode_idx"] = task["trial"]
    return self._stock.reset(task)

  def step(self, action: dict) -> Any:
    """Executes an action, and notes whether the server has more ready."""
    self._queued = action.get("queued", 0)
    return self._stock.step(action)

  def make_obs(self, raw: Any, task: dict) -> dict:
    """Adds masks to the observations that the policy will be shown."""
    seen = self._stock.make_obs(raw, task)
    replans = not self._queued or seen.get("episode_restart")
    if self._send_masks and replans:
      seen.update(self.draw_masks(raw, seen["images"]))
    return seen


def relabel(
  ids: np.ndarray, owners: dict[int, str], instances: list[str]
) -> np.ndarray:
  """Turns a renderer's ids into indices of instances. Others become 0."""
  found, where = np.unique(ids, return_inverse=True)
  names = [owners.get(found_id, instances[0]) for found_id in found.tolist()]
  values = np.array([instances.index(name) for name in names], np.uint8)
  return values[where].reshape(ids.shape)
