"""Launches an encoder's steps on the device, and reads their results."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xpuray_kernels.ops.encoder import Spans
from xpuray_worker.device import Device, Event
from xpuray_worker.layers.encoder import Classifier, EncoderBatch, EncoderModel, pool
from xpuray_worker.models.encoder import Encoder
from xpuray_worker.models.pooling import Method
from xpuray_worker.scheduling.encoder.scheduler import Input


class Encoded(NamedTuple):
    """A step that the device may still be working on."""

    table: Tensor  # [inputs, pooled_size] in float32, on the host
    done: Event

    def wait(self) -> NDArray[np.float32]:
        self.done.synchronize()
        return self.table.numpy()


class EncoderRunner:
    def __init__(self, model: EncoderModel, method: Method, classifier: Classifier | None, device: Device) -> None:
        self.model = model
        self.mark: Callable[[], None] = lambda: None  # called after each layer
        self._method = method
        self._classifier = classifier
        self._device = device

    @torch.inference_mode()
    def launch(self, inputs: Sequence[Input]) -> Encoded:
        batch = make_batch(inputs, self.model.encoder, self._device)
        pooled = pool(self.model.forward(batch, self.mark), batch.spans, self._method)
        if self._classifier:
            pooled = self._classifier.logits(pooled)
        return Encoded(self._device.download(pooled), self._device.mark())


def make_batch(inputs: Sequence[Input], encoder: Encoder, device: Device) -> EncoderBatch:
    lengths = [len(each.prompt) for each in inputs]
    token_ids = np.concatenate([np.asarray(each.prompt, np.int32) for each in inputs])
    starts = np.repeat(np.cumsum(lengths) - lengths, lengths)  # of each token's input
    positions = np.arange(len(token_ids)) - starts
    types = positions >= np.repeat([each.second_segment for each in inputs], lengths)
    if encoder.is_roberta:  # a padding token in the text is not counted
        counts = token_ids != encoder.padding_id
        before = np.cumsum(counts) - counts
        positions = (before - before[starts] + 1) * counts + encoder.padding_id
    rows = np.stack([token_ids, positions, types & (encoder.num_token_types > 1)])
    return EncoderBatch(device.upload(rows, np.int32), Spans.of(lengths, device.torch_device))
