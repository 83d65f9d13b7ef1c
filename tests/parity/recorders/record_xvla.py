"""Records a case of X-VLA on LIBERO. Run it with lerobot 0.4.4."""

from unittest import mock

import cases
from lerobot.configs import policies
from lerobot.policies import factory
from lerobot.policies.xvla import modeling_xvla
from lerobot.policies.xvla import processor_xvla
import numpy as np
from scipy.spatial import transform
import torch
import watching


def load(checkpoint):
  """Returns the policy in float32 on the CPU, and its two pipelines."""
  config = policies.PreTrainedConfig.from_pretrained(checkpoint)
  config.device, config.dtype = "cpu", "float32"
  policy = modeling_xvla.XVLAPolicy.from_pretrained(checkpoint, config=config)
  before, after = factory.make_pre_post_processors(
    config,
    checkpoint,
    preprocessor_overrides={"device_processor": {"device": "cpu"}},
  )
  return policy.eval(), before, after


def prepare(pipeline, prompt, raw, position, rotation):
  pictures = torch.from_numpy(raw).permute(0, 3, 1, 2)[:, None] / 255
  hand = {"pos": torch.tensor(position[None]), "mat": torch.tensor(rotation)}
  seen = processor_xvla.LiberoProcessorStep().observation(
    {
      "observation.images.image": pictures[0],
      "observation.images.image2": pictures[1],
      "observation.robot_state": {"eef": hand},
    }
  )
  # lerobot has this step in two pipelines, and it must run once.
  normalize = processor_xvla.XVLAImageNetNormalizeProcessorStep
  if not any(isinstance(step, normalize) for step in pipeline.steps):
    pipeline.steps = [*pipeline.steps, normalize()]
  return pipeline({**seen, "task": prompt})


def watch(policy, batch, noise, in_encoder=None, in_actor=None):
  """Returns the actions, and what the two transformers computed."""
  encoder = policy.model.vlm.language_model.model.encoder
  actor = policy.model.transformer
  with (
    torch.no_grad(),
    mock.patch("torch.randn", return_value=torch.from_numpy(noise[None])),
    watching.calls(*encoder.layers) as encoded,
    watching.calls(*actor.blocks) as acted,
    watching.calls(actor.action_decoder) as predicted,
    watching.attention(encoder.layers, in_encoder),
    watching.attention(actor.blocks, in_actor) as seen,
  ):
    actions = policy.predict_action_chunk({**batch})
  depth = len(actor.blocks)
  hidden, first = (
    np.stack([it[0][0], *(result for _, result in it)])
    for it in (encoded, acted[:depth])
  )
  attention = np.stack([weights[: len(noise)] for weights, _ in seen])
  return actions[0], {
    "encoder": hidden,
    "actor": first,
    "step_predictions": np.stack([result for _, result in predicted]),
    "attn_action_first_step": attention[:depth],
    "attn_action_last_step": attention[-depth:],
  }


def main():
  flags = cases.parser(__doc__).parse_args()
  home = cases.folder(flags, "xvla_lerobot")
  policy, before, after = load(flags.checkpoint)
  for step in before.steps:
    if hasattr(step, "input_tokenizer"):
      step.input_tokenizer.save_pretrained(home / "tokenizer")
  raw, state = cases.observation(flags)
  rotation = transform.Rotation.from_rotvec(state[None, 3:6]).as_matrix()
  batch = prepare(before, flags.prompt, raw, state[:3], rotation)
  shape = (policy.model.chunk_size, policy.model.dim_action)
  noise = np.random.default_rng(0).standard_normal(shape, np.float32)
  actions, seen = watch(policy, batch, noise)
  hidden, first = seen.pop("encoder"), seen.pop("actor")

  inputs = policy._build_model_inputs(batch)
  pixels, present = inputs["image_input"][0], inputs["image_mask"][0]
  with torch.no_grad():
    features = policy.model.vlm._encode_image(pixels[present]).numpy()
  real = batch["observation.language.attention_mask"][0].numpy().astype(bool)
  image = np.arange(features.shape[1])
  slots = len(image) + np.arange(len(real))
  action, probe = np.arange(len(noise)), cases.probes(image, slots[real])
  others = (
    len(action) + hidden.shape[1] + np.arange(len(image) * (len(present) - 1))
  )
  pooled = cases.means(first, len(action) + image, len(action) + slots[real])
  to_env = processor_xvla.make_xvla_libero_pre_post_processors()[1]
  fields = {
    **{"prompt": flags.prompt, "images_raw": raw, "noise": noise},
    **{"eef_pos": state[:3], "eef_mat": rotation[0]},
    "state": inputs["proprio"][0].numpy(),
    "domain_id": int(inputs["domain_id"]),
    "pixel_values_sub": pixels[..., ::8, ::8].numpy(),
    "image_mask": present.numpy(),
    "image_features": features,
    **{"token_ids": inputs["input_ids"][0].numpy(), "token_mask": real},
    **{"idx_image": image, "idx_text": slots[real], "idx_probe": probe},
    "hidden_probe": hidden[:, probe],
    "final_probe": hidden[-1, probe],
    **cases.means(hidden, image, slots[real]),
    "policy_idx_action": action,
    "policy_idx_image": len(action) + image,
    "policy_idx_text": len(action) + slots,
    **{f"policy_{name}": value for name, value in pooled.items()},
    "action_hidden_first_step": first[:, action],
    "actions": actions.numpy(),
    "actions_env": to_env({"action": after(actions)})["action"].numpy(),
    **seen,
  }
  for name, (in_encoder, in_actor) in {
    "gen_no_image_all": ([], [(action, [*(len(action) + image), *others])]),
    "gen_no_text_all": ([], [(action, len(action) + slots)]),
    "prefill_no_vl_all": ([(image, slots), (slots, image)], []),
  }.items():
    in_encoder = cases.edges(hidden.shape[1], *in_encoder)
    in_actor = cases.edges(first.shape[1], *in_actor)
    results = {
      "actions": watch(policy, batch, noise, in_encoder, in_actor)[0].numpy(),
      "blocked_encoder": np.stack([in_encoder] * (len(hidden) - 1)),
    }
    fields |= cases.knocked_out(name, len(first) - 1, in_actor, results)
  cases.write(home, fields, flags)


if __name__ == "__main__":
  main()
