"""What the stand-ins for Intel's XPU libraries compute, on CPU tensors and in float64, and the checks they share.

Where upstream reads memory by a layout that it assumes, a stand-in demands that layout.
"""

import torch

HALVES = (torch.float16, torch.bfloat16)


def require(condition, message):
    if not condition:
        raise RuntimeError(message)


def dense(dtype=None, **tensors):
    for name, tensor in tensors.items():
        require(tensor.is_contiguous(), f"{name} must be contiguous")
        require(dtype in (None, tensor.dtype), f"{name} must be {dtype}, not {tensor.dtype}")


def dense_rows(dtype, **tensors):
    """For kernels that read the stride between tokens and no other."""
    dense(dtype, **{f"each token of {name}": tensor[0] for name, tensor in tensors.items()})


def normed(x, weight, eps):
    require(weight.shape == x.shape[-1:] and weight.dtype == x.dtype, "the weight must match the input")
    exact = x.double()
    return (exact * (exact.pow(2).mean(-1, keepdim=True) + eps) ** -0.5 * weight.double()).to(x.dtype)


def silu(x):
    return x / (1 + (-x).exp())


def gelu_tanh(x):
    return x / 2 * (1 + ((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)).tanh())


def gate(x, out, activation=silu):
    dense(x.dtype, out=out)
    require(out.shape == (*x.shape[:-1], x.shape[-1] // 2), "the input must be twice as wide as the output")
    first, second = x.double().chunk(2, dim=-1)
    out.copy_(activation(first) * second)


def rotate(heads, positions, table, is_neox):
    """In place, on [tokens, heads, head_size]. A row of the table holds the cosines and then the sines."""
    dense(torch.int64, positions=positions)
    dense(heads.dtype, cos_sin_cache=table)
    require(len(heads) == len(positions), "there must be a position for each token")
    width = table.shape[1]
    cos, sin = table[positions, None].double().chunk(2, dim=-1)
    x, y = heads[..., :width].chunk(2, dim=-1) if is_neox else (heads[..., 0:width:2], heads[..., 1:width:2])
    new_x, new_y = x * cos - y * sin, y * cos + x * sin
    x.copy_(new_x), y.copy_(new_y)


def products(x, weights, indices):
    """The rows whose index is not negative, and each one's product with its matrix of [adapters, outputs, inputs]."""
    dense(inputs=x, indices=indices, weights=weights)
    require(weights.dtype in HALVES, "the weights must be fp16 or bf16")
    require(x.dim() == 2 and weights.dim() == 3 and x.shape[1] == weights.shape[2], "the weights must match the input")
    require(indices.shape == x.shape[:1] and indices.max() < len(weights), "each row needs the index of an adapter")
    rows = indices >= 0
    return rows, (weights[indices[rows]].double() @ x[rows, :, None].double())[..., 0]


def add_products(x, weights, out, indices, offset, is_added):
    """To the columns from `offset` on. A product is rounded before it is added."""
    dense(output=out)
    require(out.dim() == 2 and len(out) == len(x), "the output must have a row for each input")
    require(0 <= offset <= out.shape[1] - weights.shape[1], "the slice must lie within the output")
    rows, values = products(x, weights, indices)
    columns = out[:, offset : offset + weights.shape[1]]
    columns[rows] = values.to(out.dtype) + (columns[rows] if is_added else 0)


def register(schemas):
    """Gives the libraries, as their operations last only while they are held."""
    libraries = []
    for schema, function in schemas.items():
        namespace, _, signature = schema.partition("::")
        library = torch.library.Library(namespace, "FRAGMENT")
        library.impl(library.define(signature), function, "CompositeExplicitAutograd")
        libraries.append(library)
    return libraries


def store(key, value, key_cache, value_cache, slots):
    """The caches are [blocks, block_size, kv_heads, head_size]. Negative slots are skipped."""
    dense_rows(key.dtype, key=key, value=value)
    dense(key.dtype, key_cache=key_cache, value_cache=value_cache)
    dense(slot_mapping=slots)
    require(key_cache.dim() == 4 and key_cache.shape[2:] == key.shape[1:], "the cache has another layout")
    for token, slot in enumerate(slots.tolist()):
        if slot >= 0:
            place = divmod(slot, key_cache.shape[1])
            key_cache[place], value_cache[place] = key[token], value[token]


def attend(
    out, query, keys, values, starts, lengths, max_query, max_context, tables, scale, causal, left, right, sinks=None
):
    """Reads every page of a context whole, as a tiled kernel does, so a NaN in a masked value spoils the result."""
    require(query.dtype in HALVES, "attention takes only fp16 and bf16")
    dense(query.dtype, out=out, key_cache=keys, value_cache=values)
    dense(torch.int32, cu_seqlens_q=starts, block_table=tables)
    require(query.dim() == 3 and out.shape == query.shape, "query and out must be [tokens, heads, head_size]")
    require(keys.shape == values.shape and keys.shape[3] == query.shape[2], "the cache has another layout")
    require(query.shape[1] % keys.shape[2] == 0, "the heads must be a multiple of the KV heads")
    require(len(tables) == len(lengths) == len(starts) - 1, "there must be a table and a length for each sequence")
    require(starts[0] == 0 and starts[-1] == len(query), "cu_seqlens_q must cover the query")
    require(starts.diff().max() <= max_query and lengths.max() <= max_context, "a sequence is longer than its maximum")
    if sinks is not None:
        dense(query.dtype, sinks=sinks)
        require(sinks.shape == query.shape[1:2], "there must be a sink for each head")
    block_size, group = keys.shape[1], query.shape[1] // keys.shape[2]
    for start, stop, length, table in zip(starts[:-1], starts[1:], lengths.tolist(), tables, strict=True):
        require(length <= len(table) * block_size, "a context is longer than its table")
        pages = table[: (length + block_size - 1) // block_size].long()
        row, column = torch.arange(length - (stop - start), length)[:, None], torch.arange(len(pages) * block_size)
        seen = (column < length) & (column >= (row - left if left >= 0 else 0 * row))
        if causal or right >= 0:
            seen &= column <= row + (0 if causal else right)
        own_keys, own_values = (x[pages].flatten(0, 1).double() for x in (keys, values))
        for head in range(query.shape[1]):
            scores = query[start:stop, head].double() @ own_keys[:, head // group].T * scale
            sink = scores.new_full((len(scores), 1), -torch.inf if sinks is None else float(sinks[head]))
            weights = torch.cat((scores.where(seen, -torch.inf), sink), dim=1).softmax(-1)[:, :-1]
            out[start:stop, head] = weights @ own_values[:, head // group]
