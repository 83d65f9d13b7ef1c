"""Looks into a PyTorch model, and removes edges, without changing its code."""

import contextlib
from unittest import mock

import torch


@contextlib.contextmanager
def calls(*modules):
  """Yields the first argument and the result of each call, in order."""
  seen = []

  def note(_, arguments, result):
    result = result[0] if isinstance(result, tuple) else result
    seen.append([it[0].numpy().copy() for it in (arguments[0], result)])

  hooks = [module.register_forward_hook(note) for module in modules]
  try:
    yield seen
  finally:
    for hook in hooks:
      hook.remove()


@contextlib.contextmanager
def attention(layers, blocked=None):
  """Yields the layers' attention, averaged over heads, and its allowed edges.

  Asking `transformers` for the weights would change its mask. So the fused
  kernel still runs, and the weights are computed beside it.

  Args:
    layers: The modules to watch.
    blocked: Edges to remove, `[tokens, tokens]`. A call's queries are the last
      of its keys.
  """
  fused = torch.nn.functional.scaled_dot_product_attention
  seen, inside = [], []

  def attend(query, key, value, attn_mask=None, is_causal=False, **rest):
    if not inside:
      return fused(query, key, value, attn_mask, is_causal=is_causal, **rest)
    queries, keys = query.shape[-2], key.shape[-2]
    allowed = torch.ones(queries, keys, dtype=torch.bool)
    if is_causal:
      allowed = allowed.tril()
    if attn_mask is not None:
      allowed &= attn_mask[0, 0] == (attn_mask.dtype == torch.bool)
    if blocked is not None:
      allowed &= ~torch.from_numpy(blocked[keys - queries : keys, :keys])
    logits = query @ key.transpose(-1, -2) * query.shape[-1] ** -0.5
    weights = logits.masked_fill(~allowed, -torch.inf).softmax(-1)
    seen.append((weights[0].mean(0).numpy(), allowed.numpy()))
    if blocked is None:
      return fused(query, key, value, attn_mask, is_causal=is_causal, **rest)
    return fused(query, key, value, allowed, **rest)

  with contextlib.ExitStack() as stack:
    for layer in layers:
      before = layer.register_forward_pre_hook(lambda *_: inside.append(True))
      after = layer.register_forward_hook(lambda *_: inside.clear())
      stack.callback(before.remove)
      stack.callback(after.remove)
    stack.enter_context(
      mock.patch("torch.nn.functional.scaled_dot_product_attention", attend)
    )
    yield seen
  if not seen:
    raise SystemExit("The model does not use PyTorch's fused attention.")
