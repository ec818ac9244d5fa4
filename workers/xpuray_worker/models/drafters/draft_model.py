"""A whole small model with the target's tokenizer."""

from xpuray_worker.config import ConfigError
from xpuray_worker.models.architecture import Architecture
from xpuray_worker.models.drafters.architecture import DrafterArchitecture

_PADDING_TOKENS = 1024  # the models of one family pad the same vocabulary to different sizes


def read_draft_model(own: Architecture, target: Architecture) -> DrafterArchitecture:
    if abs(own.vocab_size - target.vocab_size) > _PADDING_TOKENS:
        raise ConfigError(
            f"The draft model has {own.vocab_size:,} tokens, and the model {target.vocab_size:,}. "
            "In --speculative-config, name a model with the same tokenizer."
        )
    return DrafterArchitecture(method="draft_model", own=own, has_vocabulary=True)
