"""Tells the operator of a drafter whose tokens are hardly ever accepted."""

import logging

from xpuray_worker.protocol.messages import Load

FAILING = (
    "Hardly any of the drafter's tokens is accepted, so it takes memory and gives no speed. Answers are not affected. "
    "It may belong to another model, or its weights may have been lost or damaged when the model was fine-tuned or "
    "quantized. An adapter or unusual prompts can do this too. Use a drafter that was made for this model, or give "
    "--speculative-config.method suffix, which needs none."
)

logger = logging.getLogger(__name__)


class DrafterWatch:
    """Logs once, however often the failure comes and goes."""

    def __init__(self) -> None:
        self._has_logged = False

    def note(self, load: Load) -> None:
        if load.drafts.is_drafter_failing and not self._has_logged:
            self._has_logged = True
            logger.warning("%s", FAILING)
