"""Stands in for the router and the grouped matmul of vllm-xpu-kernels.

The schemas are those in the 0.1.16.2 wheel. The checks, and the clamped SwiGLU, follow vllm-project/vllm-xpu-kernels
at 4543b58: in csrc, activation.cpp, moe/topk.cpp, moe/remap_hidden_states.cpp, moe/moe_gather.cpp and
xpu/grouped_gemm/xe_2/grouped_gemm_xe2_interface.hpp. What upstream takes on trust, such as the dtype behind a pointer,
is checked here too.
"""

import torch

from tests.support.stand_ins.maths import HALVES, dense, require

CHOICES = (1, 2, 4, 6, 7, 8, 10, 16)
E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def topk_softmax(weights, indices, token_expert_indices, logits, renormalize, bias, is_padding):
    require(bias is None and is_padding is None, "not in the stand-in")
    dense(gating_output=logits, topk_indices=indices)
    dense(torch.float32, topk_weights=weights)
    dense(torch.int32, token_expert_indices=token_expert_indices)
    require(indices.dtype in (torch.int32, torch.int64), "the indices must be int32 or int64")
    require(weights.shape == indices.shape == token_expert_indices.shape, "the outputs must be [tokens, topk]")
    for token, row in enumerate(logits.double().softmax(1)):
        best = sorted(range(len(row)), key=(-row).tolist().__getitem__)[: weights.shape[1]]
        best = [0] * len(best) if row.isnan().any() else best  # no NaN wins a comparison
        indices[token] = torch.tensor(best)
        weights[token] = row[best] / (row[best].sum() if renormalize else 1)


def remap_hidden_states(x, scales, rows, row_scales, expert_map, counts, places, chosen, total, local):
    """Adds to `counts`. The order of an expert's rows comes from atomics, so here it is backwards."""
    require(scales is None and row_scales is None and expert_map is None and total == local, "not in the stand-in")
    dense(x.dtype, hidden_states=x, remapped_hidden_states=rows)
    dense(torch.int32, rows_per_expert=counts, unpermuted_row_to_permuted_row=places)
    dense(topk_ids=chosen)
    require(chosen.dtype in (torch.int32, torch.int64), "topk_ids must be int64 or int32")
    require(chosen.shape == places.shape and len(chosen) == len(x), "topk_ids must be [num_rows, TopK]")
    require(chosen.shape[1] in CHOICES, "Unsupported TopK value")
    require(rows.shape == (chosen.numel(), x.shape[1]), "the rows must be [num_rows * TopK, hidden_size]")
    require(len(counts) == local <= 1024 and not counts.any(), "rows_per_expert must be a zero for each expert")
    require(x.shape[1] * x.itemsize % 16 == 0, "a row must fill whole runs of 16 bytes")
    pairs = sorted(enumerate(chosen.flatten().tolist()), key=lambda pair: (pair[1], -pair[0]))
    for place, (pair, expert) in enumerate(pairs):
        counts[expert] += 1
        places.view(-1)[pair], rows[place] = place, x[pair // chosen.shape[1]]


def _matrices(a, b, scales, n, k):
    """Checks the stack, and gives a function for one expert's [k, n] in float64."""
    count = len(b)
    if b.dtype == torch.float4_e2m1fn_x2:
        require(b.shape == (count, n, k // 2), "mxfp4 weights must be [E, N, K / 2]")
        dense(torch.uint8, ptr_scales=scales)
        require(scales.shape == (count, n, k / 32), "mxfp4 scales must be [E, N, K / 32]")

        def numbers(expert):
            pairs = b.view(torch.uint8)[expert].long()
            return torch.tensor(E2M1, dtype=torch.float64)[torch.stack((pairs % 16, pairs // 16), dim=2).flatten(1)]

        return lambda expert: (numbers(expert) * (scales[expert].double() - 127).exp2().repeat_interleave(32, 1)).T
    if b.dtype == torch.int8:
        require(b.shape == (count, n, k // 2), "int4 weights must be [E, N, K / 2]")
        dense(a.dtype, ptr_scales=scales)
        require(scales.dim() == 3 and scales.shape[:2] == (count, n), "int4 scales must be [E, N, groups]")
        size = k / scales.shape[2]
        require(size in (32, 64, 128, 256), "group_size must be 32, 64, 128 or 256")

        def signed(expert):
            return torch.stack((b[expert] << 4 >> 4, b[expert] >> 4), dim=2).flatten(1)

        return lambda expert: (signed(expert) * scales[expert].double().repeat_interleave(int(size), 1)).T
    require(b.shape == (count, k, n), "ptr_B must be [E, K, N]")
    if b.dtype != torch.float8_e4m3fn:
        require(scales is None and b.dtype == a.dtype, "16-bit weights have the input's dtype and no scales")
        return lambda expert: b[expert].double()
    dense(torch.float32, ptr_scales=scales)
    if scales.dim() != 3:
        require(scales.shape == (count,), "ptr_scales of fp8 must be 1D [num_experts]")
        return lambda expert: b[expert].double() * scales[expert]
    require(scales.shape == (count, k / 128, n / 128), "block-fp8 scales must be [E, K/128, N/128]")
    return lambda expert: b[expert].double() * scales[expert].repeat_interleave(128, 0).repeat_interleave(128, 1)


def cutlass_grouped_gemm_interface(a, a_scale, b, b_scale, bias, d, counts, n, k, num_experts):
    require(a_scale is None, "not in the stand-in")
    if bias is not None:
        dense(a.dtype, ptr_bias=bias)
        require(bias.shape == (num_experts, n), "ptr_bias must be [num_experts, N]")
    require(a.dtype in HALVES, "for another dtype no kernel is launched")
    dense(a.dtype, ptr_A=a, ptr_D=d)
    dense(ptr_B=b)
    dense(torch.int32, rows_per_expert=counts)
    require(n % 8 == 0, "N must be divisible by 8")
    require(a.shape == (len(d), k) and d.shape == (len(a), n), "ptr_A must be [M, K] and ptr_D [M, N]")
    require(len(b) == len(counts) == num_experts, "ptr_B.size(0) must match num_experts")
    matrix = _matrices(a, b, b_scale, n, k)
    for expert, (rows, out) in enumerate(zip(a.split(counts.tolist()), d.split(counts.tolist()), strict=True)):
        if len(rows):
            out.copy_(rows.double() @ matrix(expert) + (0 if bias is None else bias[expert]))
    return d


def swigluoai_and_mul(out, input, alpha=1.702, limit=7.0):
    """Unlike the other activations, it takes gate and up in alternate columns."""
    dense(input.dtype, out=out, input=input)
    require(input.shape == (len(out), 2 * out.shape[1]), "the input must be twice as wide as the output")
    gate, up = input[:, ::2].double().clamp(max=limit), input[:, 1::2].double().clamp(-limit, limit)
    out.copy_((up + 1) * gate / (1 + (-alpha * gate).exp()))


def moe_gather(output, rows, weights, places, num_experts):
    dense(output.dtype, output=output, moe_output=rows)
    dense(torch.float32, topk_weights=weights)
    dense(torch.int32, unpermuted_row_to_permuted_row=places)
    require(weights.shape[1] in CHOICES, "no kernel has this TOPK")
    output.copy_((rows[places.view(weights.shape)].double() * weights[..., None]).sum(1))


SCHEMAS = {
    "_C::swigluoai_and_mul(Tensor! out, Tensor input, float alpha=1.702, float limit=7.0) -> ()": swigluoai_and_mul,
    "_moe_C::topk_softmax(Tensor! topk_weights, Tensor! topk_indices, Tensor! token_expert_indices, "
    "Tensor gating_output, bool renormalize, Tensor? bias, Tensor? is_padding) -> ()": topk_softmax,
    "_moe_C::remap_hidden_states(Tensor hidden_states, Tensor? hidden_states_scales, Tensor remapped_hidden_states, "
    "Tensor? remapped_hidden_states_scales, Tensor? expert_map, Tensor rows_per_expert, "
    "Tensor unpermuted_row_to_permuted_row, Tensor topk_ids, int total_experts_num, "
    "int local_experts_num) -> ()": remap_hidden_states,
    "_xpu_C::cutlass_grouped_gemm_interface(Tensor ptr_A, Tensor? ptr_A_scale, Tensor ptr_B, Tensor? ptr_B_scale, "
    "Tensor? ptr_bias, Tensor ptr_D, Tensor rows_per_expert, int N, int K, "
    "int num_experts) -> Tensor": cutlass_grouped_gemm_interface,
    "_moe_C::moe_gather(Tensor! output, Tensor moe_output, Tensor topk_weights, "
    "Tensor unpermuted_row_to_permuted_row, int num_experts) -> ()": moe_gather,
}
