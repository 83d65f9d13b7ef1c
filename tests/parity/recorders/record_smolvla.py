"""Records a case of SmolVLA, for any robot. Run it with lerobot 0.7.1."""

import contextlib
import pathlib
from unittest import mock

import cases
from lerobot.configs import policies
from lerobot.policies import factory
from lerobot.policies.smolvla import modeling_smolvla
import numpy as np
from safetensors import torch as safetensors_torch
import torch
import watching

IMAGES, STATE = "observation.images.", "observation.state"


def load(checkpoint):
  """Returns the policy in float32 on the CPU, and its two pipelines."""
  config = policies.PreTrainedConfig.from_pretrained(checkpoint)
  config.device, config.compile_model = "cpu", False
  config.load_vlm_weights = False  # The checkpoint's own replace them.
  if (pathlib.Path(checkpoint) / config.vlm_model_name).is_dir():
    config.vlm_model_name = str(pathlib.Path(checkpoint, config.vlm_model_name))
  policy = modeling_smolvla.SmolVLAPolicy.from_pretrained(
    checkpoint, config=config
  )
  # lerobot has rounded some weights to bfloat16, so they are read again.
  stored = safetensors_torch.load_file(f"{checkpoint}/model.safetensors")
  policy.float().load_state_dict(stored, strict=False)
  before, after = factory.make_pre_post_processors(
    config,
    checkpoint,
    preprocessor_overrides={"device_processor": {"device": "cpu"}},
    postprocessor_overrides={"device_processor": {"device": "cpu"}},
  )
  return policy.eval(), before, after


def attribute(pipeline, name):
  """Returns an attribute of the first step that has it."""
  steps = [step for step in pipeline.steps if hasattr(step, name)]
  return getattr(steps[0], name) if steps else {}


def made_up_observation(config, pipeline):
  """Returns an image for each camera of the robot, and a usual state."""
  sources = {new: old for old, new in attribute(pipeline, "rename_map").items()}
  features = [name for name in config.image_features if "empty" not in name]
  rng, observation = np.random.default_rng(0), {}
  for feature in [name for name in features if name in sources] or features:
    _, height, width = config.image_features[feature].shape
    rows, columns = np.mgrid[:height, :width][..., None]
    down, across, phase = rng.uniform(0, 12, (3, 3))
    waves = np.sin(rows * down / height + phase)
    waves = waves * np.cos(columns * across / width)
    camera = sources.get(feature, feature).removeprefix(IMAGES)
    observation[f"image.{camera}"] = np.uint8(128 + 120 * waves)
  state = np.zeros(config.robot_state_feature.shape)
  if statistics := attribute(pipeline, "stats").get(STATE):
    mean, deviation = (np.array(statistics[name]) for name in ("mean", "std"))
    state = mean + deviation * rng.uniform(-1, 1, mean.shape)
  return observation | {"state": np.float32(state)}


def prepare(pipeline, prompt, observation):
  batch = {"task": prompt, STATE: torch.tensor(observation["state"]).float()}
  for name, image in observation.items():
    if name.startswith("image."):
      feature = IMAGES + name.removeprefix("image.")
      batch[feature] = torch.from_numpy(image).permute(2, 0, 1) / 255
  return pipeline(batch)


@contextlib.contextmanager
def attention(model, blocked):
  """Removes edges, `[layers, tokens, tokens]`, and yields what is attended to.

  Yields:
    For each call of a layer, its weights averaged over heads, with zeros for
    the keys that it lacks.
  """
  seen, softmax = [], torch.nn.functional.softmax

  def watched(run_layer):
    def run(layers, states, layer, positions, mask, *others, **named):
      queries, keys = mask.shape[1:]
      if blocked is not None:
        removed = blocked[layer, keys - queries : keys, :keys]
        mask = mask & ~torch.from_numpy(removed)
      seen.append(np.zeros((queries, keys), np.float32))

      def noting(logits, dim):
        weights = softmax(logits, dim=dim)
        seen[-1][:, : weights.shape[-1]] = weights[0].mean(0).numpy()
        return weights

      with mock.patch("torch.nn.functional.softmax", noting):
        return run_layer(
          layers, states, layer, positions, mask, *others, **named
        )

    return run

  with mock.patch.multiple(
    model,
    forward_attn_layer=watched(model.forward_attn_layer),
    forward_cross_attn_layer=watched(model.forward_cross_attn_layer),
  ):
    yield seen


def watch(policy, batch, noise, blocked=None):
  """Returns the normalized actions, and what was computed on the way."""
  model = policy.model.vlm_with_expert
  text = model.get_vlm_model().text_model
  norms = [*(layer.input_layernorm for layer in text.layers), text.norm]
  with (
    watching.calls(*norms) as normed,
    watching.calls(model.get_vlm_model().connector) as images,
    watching.calls(policy.model.action_out_proj) as velocities,
    attention(model, blocked) as attended,
  ):
    actions = policy.predict_action_chunk(
      {**batch}, noise=torch.from_numpy(noise[None])
    )
  depth = len(text.layers)
  return actions, {
    "states": np.stack([states for states, _ in normed]),
    "image_tokens": len(images[0][1]),
    "first_velocity": velocities[0][1],
    "attention": np.stack(attended[depth : 2 * depth]),
  }


def label_tokens(policy, batch, image_tokens, prefix_length):
  """Names each of lerobot's tokens: the prefix, and then the actions."""
  markers = ["marker"] * policy.config.add_image_special_tokens
  labels = []
  for camera, mask in enumerate(policy.prepare_images(batch)[1]):
    image = [f"camera{camera}" if mask.item() else "masked"] * image_tokens
    labels += [*markers, *markers, *image, *markers]
  is_real = batch["observation.language.attention_mask"][0]
  labels += [*("text" if real else "masked" for real in is_real), "state"]
  labels += ["masked"] * (prefix_length - len(labels))
  return np.array(labels + ["action"] * policy.config.chunk_size)


def knockouts(labels, depth):
  """Returns the edges that each of our conditions removes, by its label."""
  cameras = sorted({label for label in labels if label.startswith("camera")})
  image = np.flatnonzero(np.isin(labels, cameras))
  text, state, action, last_camera = (
    np.flatnonzero(labels == label)
    for label in ("text", "state", "action", cameras[-1])
  )
  every, last = range(depth), depth - 1
  found = {}
  for name, (layers, pairs) in {
    "gen_no_image": (every, [(action, image)]),
    "gen_no_text": (every, [(action, text)]),
    "prefill_no_vl": (every, [(image, text), (text, image)]),
    "action:LAST_CAMERA": (every, [(action, last_camera)]),
    "action:proprio": (every, [(action, state)]),
    "proprio:image": (every, [(state, image)]),
    "gen_no_image@0w1": ([0], [(action, image)]),
    f"gen_no_image@{last}w1": ([last], [(action, image)]),
  }.items():
    found[name] = np.zeros((depth, len(labels), len(labels)), bool)
    found[name][layers] = cases.edges(len(labels), *pairs)
  return found


def record(checkpoint, prompt, observation=None):
  """Returns the fields of a case. Masked tokens are left out of all."""
  policy, before, after = load(checkpoint)
  config = policy.config
  observation = observation or made_up_observation(config, before)
  batch = prepare(before, prompt, observation)
  shape = (config.chunk_size, config.max_action_dim)
  noise = np.random.default_rng(0).standard_normal(shape, np.float32)
  actions, seen = watch(policy, batch, noise)
  depth, prefix_length = len(seen["attention"]), seen["states"].shape[1]
  labels = label_tokens(policy, batch, seen["image_tokens"], prefix_length)
  real = labels != "masked"
  states = seen["states"][:, real[:prefix_length]]
  fields = {
    **observation,
    "instruction": prompt,
    "noise": noise,
    "token_ids": batch["observation.language.tokens"][0].numpy(),
    "token_mask": batch["observation.language.attention_mask"][0].numpy() > 0,
    "normalized_state": batch[STATE][0].numpy(),
    "prefix_embeddings": states[0],
    "prefix_states": states[1:],
    "prefix_mask": np.ones(states.shape[1], bool),
    "first_velocity": seen["first_velocity"],
    "attn_action_first_step": seen["attention"][..., real],
    "normalized_actions": actions[0].numpy().copy(),
    "actions": after(actions)[0].numpy(),
  }
  for name, blocked in knockouts(labels, depth).items():
    changed, _ = watch(policy, batch, noise, blocked)
    fields[f"ko.{name}.normalized_actions"] = changed[0].numpy()
  return fields


def main():
  flags = cases.parser(
    __doc__,
    observation="An .npz of `state` and of each camera's `image.NAME`, "
    "uint8[height, width, 3].",
  ).parse_args()
  home = cases.folder(flags, "smolvla_lerobot")
  observation = dict(np.load(flags.observation)) if flags.observation else None
  fields = record(str(home / "checkpoint"), flags.prompt, observation)
  cases.write(home, fields, flags)


if __name__ == "__main__":
  main()
