"""Records a case of OpenVLA-OFT. Put its checkout on PYTHONPATH.

For a model of two arms, add --robot=aloha. OFT's code looks for that word among
the arguments.
"""

import pathlib
import types
from unittest import mock

import cases
from experiments.robot import openvla_utils
from experiments.robot import robot_utils
import llama_case
import numpy as np
from prismatic.models import action_heads
from prismatic.models import projectors
from prismatic.vla import constants
import torch


def filled(module, flags, name):
  file = openvla_utils.find_checkpoint_file(flags.checkpoint, name)
  module.load_state_dict(openvla_utils.load_component_state_dict(file))
  return module.eval()


def with_film(model, flags):
  settings = types.SimpleNamespace(
    lora_rank=flags.lora_rank, pretrained_checkpoint=flags.checkpoint
  )
  # It would round the towers to bfloat16.
  with mock.patch.object(
    torch.nn.Module, "to", lambda module, *_, **__: module
  ):
    return openvla_utils._apply_film_to_vla(model, settings).eval()


def without_instruction(model, act, fields):
  """Returns the actions when FiLM is not given the instruction's tokens."""
  process = model._process_vision_features
  places = fields["idx_instruction"] - fields["idx_text"][0] + 1

  def process_the_rest(pixels, embeddings, use_film):
    kept = np.setdiff1d(np.arange(embeddings.shape[1]), places)
    return process(pixels, embeddings[:, kept], use_film)

  with mock.patch.object(model, "_process_vision_features", process_the_rest):
    return act()["actions_normalized"]


def main():
  parser = llama_case.parse(__doc__)
  parser.add_argument("--robot", choices=["aloha"])
  parser.add_argument("--lora_rank", type=int, default=32, help="For FiLM.")
  flags = parser.parse_args()
  home = cases.folder(flags, "openvla_oft")
  raw, state = cases.observation(flags)
  model, processor = llama_case.load(flags), llama_case.Processor(flags)
  has_film = any(pathlib.Path(flags.checkpoint).glob("vision_backbone--*"))
  if has_film:
    model = with_film(model, flags)
  model.vision_backbone.set_num_images_in_input(len(raw))
  width = model.llm_dim
  head = action_heads.L1RegressionActionHead(width, width, constants.ACTION_DIM)
  projector = projectors.ProprioProjector(width, len(state))
  head = filled(head, flags, "action_head")
  projector = filled(projector, flags, "proprio_projector")
  settings = types.SimpleNamespace(
    num_images_in_input=len(raw),
    center_crop=True,
    use_proprio=True,
    unnorm_key=flags.unnorm_key,
  )
  turned = raw[:, ::-1, ::-1]
  stages = llama_case.picture_stages(
    lambda it: openvla_utils.resize_image_for_policy(
      it, openvla_utils.OPENVLA_IMAGE_SIZE
    ),
    turned[0],
  )

  def act():
    processor.images.clear()
    seen = {"full_image": turned[0], "state": state}
    seen |= {
      f"wrist_{number}": image for number, image in enumerate(turned[1:])
    }
    with mock.patch.object(
      model, "_unnormalize_actions", wraps=model._unnormalize_actions
    ) as unnormalize:
      actions = openvla_utils.get_vla_action(
        settings,
        model,
        processor,
        seen,
        flags.prompt,
        head,
        projector,
        use_film=has_film,
      )
    for_simulator = np.stack(actions)
    if not flags.robot:
      for_simulator = robot_utils.invert_gripper_action(
        robot_utils.normalize_gripper_action(for_simulator)
      )
    return {
      "actions": np.stack(actions),
      "actions_normalized": unnormalize.call_args.args[0],
      "actions_env": for_simulator,
      "state_normalized": seen["state"],  # The original replaces it.
    }

  fields = llama_case.record(flags, model, processor, act, proprio=True)
  if not fields["base_mask"].all():
    raise SystemExit(
      "Attention is causal here. Install the fork of `transformers` that OFT "
      "asks for."
    )
  if has_film:
    fields["actions_no_film"] = without_instruction(model, act, fields)
  cases.write(
    home, {"images_raw": raw, "state": state, **stages, **fields}, flags
  )


if __name__ == "__main__":
  main()
