"""What each family's network would put out to follow a recorded solution.

The conventions are those of each family's training code. Nothing here calls
ours: a solution only passes through that on its way back to the simulator.
"""

import json

import numpy as np
from safetensors import numpy as safetensors_numpy
from scipy.spatial import transform

from tests import families
from tests import lerobot_checkpoints
from tests import toy
from vlatrace_jax import models
from vlatrace_jax.envs.libero import catalog
from vlatrace_jax.models.xvla import synthetic as xvla
from vlatrace_jax.runtime import acting

Rotation = transform.Rotation

# Under this condition the network's gripper is the wrong way round.
FLIPPED = "gen_no_text"
# Each value has its own uneven range, so that a mix-up shows.
_BRIDGE = (
  np.array([-0.029, -0.042, -0.026, -0.081, -0.093, -0.207, 0]),
  np.array([0.028, 0.041, 0.040, 0.082, 0.078, 0.204, 1]),
)
_CALVIN = (
  np.array([-0.85, -0.9, -1.0, -0.95, -0.82, -1.0, -1]),
  np.array([1.0, 0.84, 0.9, 0.81, 0.97, 0.88, 1]),
)
# RoboTwin's extremes, for each arm's six joints and gripper.
_JOINTS = (
  np.array([-3.2, -3.3, -3.4, -3.5, -3.6, -6.4, 0] * 2),
  np.array([3.7, 3.6, 3.5, 3.4, 3.3, 6.3, 1] * 2),
)
_DOMAINS = {"simpler_bridge": 0, "calvin": 2, "robotwin": 6}
_MEAN = np.array([0.01, -0.02, 0.03, -0.04, 0.05, -0.06, -0.1])
_DEVIATION = np.array([0.25, 0.2, 0.21, 0.16, 0.17, 0.35, 0.99])


def load(family, suite, folder):
  """Writes a checkpoint with the statistics above, and opens it."""
  low, high = _BRIDGE if suite == "simpler_bridge" else _CALVIN
  moments = {"action.mean": _MEAN, "action.std": _DEVIATION}
  if family == "pi0":
    lerobot_checkpoints.write(
      folder, family="pi0", mode="MEAN_STD", statistics=moments
    )
    return models.load(folder)
  folder.mkdir()
  if family == "xvla":
    sentences = catalog.all_instructions()
    xvla.write(folder, families.XVLA, sentences, image_size=64, horizon=30)
    return models.load(folder, domain_id=_DOMAINS[suite])
  if suite == "robotwin":
    families.write_oft(folder, sizes=(25, 14, 14))
    low, high = _JOINTS
    ends = {"min": low, "max": high, "q01": low / 2, "q99": high / 2}
    bounds = {name: values.tolist() for name, values in ends.items()}
    statistics = {"aloha": {"action": bounds, "proprio": bounds}}
    (folder / "dataset_statistics.json").write_text(json.dumps(statistics))
    return models.load(folder)
  if family == "smolvla":
    (file,) = families.write_smolvla(folder).glob("*normalizer*.safetensors")
    stored = safetensors_numpy.load_file(file)
    stored |= {name: np.float32(value) for name, value in moments.items()}
    safetensors_numpy.save_file(stored, file)
    return models.load(folder)
  state = {"q01": [-4.0] * 8, "q99": [4.0] * 8}
  if family == "pi05":
    assets = toy.write_checkpoint(folder) / "assets"
    assets /= "InternRobotics/InternData-Calvin_ABC"
    assets.mkdir(parents=True)
    actions = {"q01": low.tolist(), "q99": high.tolist()}
    state = {name: values[:7] for name, values in state.items()}
    statistics = {"norm_stats": {"state": state, "actions": actions}}
    (assets / "norm_stats.json").write_text(json.dumps(statistics))
    return models.load(folder, openpi_config="rlinf_pi05_calvin")
  families.WRITERS[family](folder)
  actions = {"q01": [*low[:6], 0], "q99": [*high[:6], 1]}
  actions["mask"] = [True] * 6 + [False]
  own = "bridge_orig" if suite == "simpler_bridge" else "calvin"
  statistics = {
    "another_robot": {"action": {"q01": [-1] * 7, "q99": [1] * 7}},
    own: {"action": actions, "proprio": state},
  }
  (folder / "dataset_statistics.json").write_text(json.dumps(statistics))
  return models.load(folder)


def outputs(family, suite, steps, *, flipped):
  """Returns the network's output for each step of a solution."""
  column = {name: np.array([step[name] for step in steps]) for name in steps[0]}
  if suite == "robotwin":
    return _two_arms(family, column["poses"], column["joints"], flipped)
  is_open = (column["is_open"] != flipped)[:, None]
  if family == "xvla":
    return _xvla(suite, column["aim"], column["aim_turn"], is_open)
  moves, (low, high) = column["move"], _CALVIN
  if suite == "simpler_bridge":  # Bridge's data has roll, pitch and yaw.
    angles = Rotation.from_rotvec(moves[:, 3:]).as_euler("xyz")
    moves, (low, high) = np.hstack([moves[:, :3], angles]), _BRIDGE
  if family in ("openvla", "openvla_oft"):
    # The gripper is not scaled, and opens at 1 in every data set.
    scaled = 2 * (moves - low[:6]) / (high - low)[:6] - 1
    assert abs(scaled).max() <= 1, "The data's range would clip this solution."
    values = np.hstack([scaled, is_open])
    return _binned(values) if family == "openvla" else values
  actions = np.hstack([moves, np.where(is_open, 1, -1)])
  if family == "pi05":
    scaled = 2 * (actions - low) / (high - low) - 1
  else:
    scaled = (actions - _MEAN) / _DEVIATION
  return np.pad(scaled, [(0, 0), (0, 32 - 7)])


def stand_in_for_the_network(monkeypatch, family, suite, solutions):
  """Leaves a server all but the forward pass. `solutions` is by task."""

  def act(actor, queries):
    chunks = []
    for query in queries:
      actor.inputs(query.shown)  # It refuses a state or images that misfit.
      task = query.noise_seed[2]
      # Warming up asks for task 0, whether or not that is run.
      steps = solutions.get(task) or next(iter(solutions.values()))
      held = {**steps[-1], "move": [0.0] * 6}  # It stays where it ends.
      values = outputs(
        family,
        suite,
        steps + [held] * 200,
        flipped=query.condition.label == FLIPPED,
      )
      chunk = values[query.frame.step or 0 :][: actor.description.replan_steps]
      chunks.append(actor.policy.to_env(chunk, query.frame.state))
    return chunks

  monkeypatch.setattr(acting.Actor, "act", act)


def _xvla(suite, places, turns, is_open):
  """Position, two columns of the rotation row by row, and 1 for closed."""
  turns = Rotation.from_rotvec(turns)
  if suite == "simpler_bridge":
    # In Bridge's data, a hand that points down is not turned at all.
    turns = turns * Rotation.from_euler("y", np.pi / 2).inv()
  columns = turns.as_matrix()[:, :, :2].reshape(-1, 6)
  arm = np.hstack([places, columns, np.where(is_open, 0.01, 0.99)])
  return np.pad(arm, [(0, 0), (0, 10)])


def _two_arms(family, poses, joints, flipped):
  """Takes `[steps, arms, values]`, each with a gripper that opens at 1."""
  opening = 1 - poses[..., -1:] if flipped else poses[..., -1:]
  if family == "openvla_oft":  # Its recipe for ALOHA scales by the extremes.
    values = np.concatenate([joints[..., :6], opening], -1).reshape(-1, 14)
    low, high = _JOINTS
    return 2 * (values - low) / (high - low) - 1
  # X-VLA's training hands RoboTwin's w-first quaternions to SciPy as they are.
  turns = Rotation.from_quat(poses[..., 3:7].reshape(-1, 4))
  columns = turns.as_matrix()[:, :, :2].reshape(-1, 2, 6)
  arms = np.concatenate([poses[..., :3], columns, 1 - opening], -1)
  return arms.reshape(-1, 20)


def _binned(values):
  """Returns the middles of OpenVLA's 255 bins, carrying each error forward."""
  edges = np.linspace(-1, 1, 256)
  middles = (edges[1:] + edges[:-1]) / 2
  binned, owed = np.zeros_like(values), np.zeros(7)
  for step, wanted in enumerate(values):
    wanted = wanted + owed
    binned[step] = middles[abs(wanted[:, None] - middles).argmin(axis=1)]
    owed[:6] = (wanted - binned[step])[:6]
  return binned
