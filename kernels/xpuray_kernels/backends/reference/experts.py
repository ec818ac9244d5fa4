"""A mixture of experts in plain torch."""

import torch
from torch import Tensor
from torch.nn import functional

from xpuray_kernels.ops.experts import SWIGLU_ALPHA, Experts
from xpuray_kernels.ops.quantized import Matrix, QuantizedWeight

_MAX_GATHERED_ELEMENTS = 1 << 25


def mix(x: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
    # A stable sort takes the lowest index among equals, which topk does not promise.
    chosen = router_logits.sort(dim=1, descending=True, stable=True).indices[:, : experts.per_token]
    logits = router_logits.float()
    shares = logits.gather(1, chosen).softmax(1) if experts.normalizes else logits.softmax(1).gather(1, chosen)
    if experts.expert_scales is not None:
        shares *= experts.expert_scales[chosen]
    run = run_by_expert if x.is_cpu else run_in_blocks
    outputs = run(x, chosen.flatten(), router_logits.shape[1], experts).unflatten(0, chosen.shape)
    total = torch.zeros_like(x, dtype=torch.float32, memory_format=torch.contiguous_format)
    for choice in range(experts.per_token):
        total.addcmul_(outputs[:, choice], shares[:, choice, None])
    return total.to(x.dtype)


def run_by_expert(x: Tensor, chosen: Tensor, count: int, experts: Experts) -> Tensor:
    """The output of each pair of a token and one of its experts. The host reads which experts were hit."""
    outputs = x.new_empty((len(chosen), x.shape[1]))
    for expert, pairs in enumerate(chosen.argsort().split(chosen.bincount(minlength=count).tolist())):
        if len(pairs):
            outputs[pairs] = _run(x[pairs // experts.per_token], expert, experts)
    return outputs


def run_in_blocks(x: Tensor, chosen: Tensor, count: int, experts: Experts) -> Tensor:
    """The same from shapes alone: the pairs are sorted into padded blocks, each of which gathers its expert."""
    pairs, hidden = len(chosen), x.shape[1]
    size = max(1, pairs // count)
    ordered, order = chosen.sort()
    bounds = torch.searchsorted(ordered, torch.arange(count + 1, device=x.device))
    own_blocks = (bounds.diff() + size - 1) // size
    ends = own_blocks.cumsum(0)
    blocks = torch.arange(min(pairs, pairs // size + count), device=x.device)
    owners = torch.searchsorted(ends, blocks, right=True).clamp_max(count - 1)
    firsts = bounds[owners] + (blocks - (ends - own_blocks)[owners]) * size
    places = firsts[:, None] + torch.arange(size, device=x.device)  # [blocks, size]
    sources = order[places.clamp_max(pairs - 1)]
    targets = sources.masked_fill(places >= bounds[owners + 1, None], pairs)  # padding goes to a spare row

    stored = experts.gate_up.values if isinstance(experts.gate_up, QuantizedWeight) else experts.gate_up
    step = max(1, _MAX_GATHERED_ELEMENTS // ((stored.shape[1] + size) * hidden))
    outputs = x.new_empty((pairs + 1, hidden))
    for first in range(0, len(blocks), step):
        part = slice(first, first + step)
        outputs[targets[part]] = _run(x[sources[part] // experts.per_token], owners[part], experts)
    return outputs[:pairs]


def _run(x: Tensor, which: int | Tensor, experts: Experts) -> Tensor:
    gate, up = _add_bias(_multiply(x, experts.gate_up, which), experts.gate_up_bias, which).chunk(2, dim=-1)
    return _add_bias(_multiply(_activate(gate, up, experts), experts.down, which), experts.down_bias, which)


def _activate(gate: Tensor, up: Tensor, experts: Experts) -> Tensor:
    if experts.activation == "clamped_swiglu":
        gate = gate.clamp(max=experts.limit)
        return gate * (SWIGLU_ALPHA * gate).sigmoid() * (up.clamp(-experts.limit, experts.limit) + 1)
    return up * (functional.silu(gate) if experts.activation == "silu" else functional.gelu(gate, approximate="tanh"))


def _add_bias(products: Tensor, biases: Tensor | None, which: int | Tensor) -> Tensor:
    return products if biases is None else products.add_(biases[which].unsqueeze(-2))


def _multiply(x: Tensor, stack: Matrix, which: int | Tensor) -> Tensor:
    """[tokens, inputs] by one expert, or [blocks, tokens, inputs] by an expert for each block."""
    if isinstance(stack, Tensor):
        return x @ stack[which].to(x.dtype).mT
    if stack.columns is not None:
        x = x.gather(-1, stack.columns[which].long().unsqueeze(-2).expand(*x.shape[:-1], -1))
    return x @ stack.select(which).dequantize(x.dtype).mT
