"""From a config to an encoder's engine that has proved itself."""

import time
from pathlib import Path

import torch

from xpuray_kernels.out_of_memory import is_out_of_memory
from xpuray_worker.config import ConfigError, EngineConfig
from xpuray_worker.device import Device, choose_dtype
from xpuray_worker.distributed.interface import Alone
from xpuray_worker.engine.encoder.checks import OPERATION, check_packing, choose_encoder_kernels, made_up_inputs
from xpuray_worker.engine.startup import Report
from xpuray_worker.engine.step_costs import measure_encoder_costs_s
from xpuray_worker.layers.encoder import Classifier, EncoderModel
from xpuray_worker.loading.checkpoint import locate, read_config
from xpuray_worker.loading.pooling import find_pooler
from xpuray_worker.loading.weights import CheckpointWeights, DummyWeights
from xpuray_worker.models.encoder import Encoder, is_encoder, read_encoder
from xpuray_worker.models.pooling import Pooler
from xpuray_worker.protocol.messages import Capacity, Loading, Ready, Work
from xpuray_worker.running.encoder import EncoderRunner
from xpuray_worker.scheduling.encoder.limits import check_encoder_config, encoder_capacity, largest_step


def names_an_encoder(config: EngineConfig, report: Report) -> bool:
    report(Loading("download"))
    folder = locate(config.model, config.revision, weights=False, download_dir=config.download_dir)
    return is_encoder(read_config(folder, config.hf_overrides))


@torch.inference_mode()
def start_encoder(
    config: EngineConfig, device: Device, report: Report, world_size: int = 1
) -> tuple[EncoderRunner, Ready]:
    check_encoder_config(config, world_size)
    has_weights = config.load_format != "dummy"
    folder = locate(config.model, config.revision, weights=has_weights, download_dir=config.download_dir)
    encoder, pooler = read_encoder(read_config(folder, config.hf_overrides)), find_pooler(folder, config)
    assert pooler is not None
    capacity = encoder_capacity(config, encoder, pooler)
    try:
        return _load_and_prove(config, encoder, pooler, folder if has_weights else None, capacity, device, report)
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise ConfigError(
                f"The weights and a step of {largest_step(capacity):,} tokens do not fit on {device.name}. "
                "Lower --max-num-batched-tokens and --max-model-len, or free memory."
            ) from error
        raise


def _load_and_prove(
    config: EngineConfig,
    encoder: Encoder,
    pooler: Pooler,
    folder: Path | None,
    capacity: Capacity,
    device: Device,
    report: Report,
) -> tuple[EncoderRunner, Ready]:
    """Without a `folder` the weights are random."""

    def time_s(lengths: tuple[int, ...]) -> float:
        report(Loading("warm-up"))
        inputs = made_up_inputs(lengths, capacity)
        if device.kind != "cpu":  # the first run may compile
            runner.launch(inputs).wait()
        began_s = time.perf_counter()
        runner.launch(inputs).wait()
        return time.perf_counter() - began_s

    place = device.torch_device, choose_dtype(config.dtype, encoder.checkpoint_dtype, device)
    weights = CheckpointWeights(folder, *place) if folder else DummyWeights(*place)
    weights.release_memory = device.release_memory
    report(Loading("kernels"))
    chosen = choose_encoder_kernels(
        config.kernels, encoder, weights, capacity, device, lambda: report(Loading("kernels"))
    )
    model = EncoderModel(encoder, weights, chosen.kernels, lambda done, total: report(Loading("weights", done, total)))
    classifier = Classifier(encoder, weights) if pooler.task == "score" else None
    runner = EncoderRunner(model, pooler.method, classifier, device)
    report(Loading("self-check"))
    proof = check_packing(model, capacity, device)
    device.release_memory()
    if device.kind != "cpu":  # the largest step takes its memory now, and smaller ones reuse it
        num_whole, rest = divmod(largest_step(capacity), capacity.max_model_len)
        time_s((capacity.max_model_len,) * num_whole + (rest,) * (rest > 0))
    between_marks = dict.fromkeys(("prefill_tokens", "attention_pairs"), 1 / encoder.num_layers)
    return runner, Ready(
        capacity=capacity,
        device=device.name,
        dtype=str(weights.dtype).removeprefix("torch."),
        kernels=chosen.kernels.names([OPERATION]),
        collective=Alone.name,
        mark_shares=tuple(between_marks.get(kind, 1.0) for kind in Work._fields),
        costs_s=measure_encoder_costs_s(capacity, time_s),
        checks=[*chosen.proofs, proof],
        memory=device.used_and_total_bytes(),
        fallbacks=[*chosen.fallbacks, *device.fallbacks],
    )
