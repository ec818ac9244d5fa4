"""An encoder's layer, with the heads of all-MiniLM-L6-v2 and of BGE-large."""

from xpuray_kernels.ops.encoder import Spans


def launch(backend, batch, empty, dtype):
    tokens = sum(batch.host_query_lens)
    spans = Spans.of(batch.host_query_lens, batch.slots.device)
    for heads, head_size in ((12, 32), (16, 64)):
        hidden = heads * head_size
        backend.attend_both_ways(*empty(tokens, 3, heads, head_size).unbind(1), spans, 1.0)
        for residual in (None, empty(tokens, hidden)):
            backend.add_layer_norm(empty(tokens, hidden), residual, empty(hidden), empty(hidden), 1e-12)
    for activation in ("gelu", "gelu_tanh"):
        backend.project(empty(tokens, 1024), (empty(4096, 1024), None), activation)
