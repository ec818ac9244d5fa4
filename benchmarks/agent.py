"""What a coding agent meets on one card: few streams, long contexts, short turns. One JSON line a figure.

    python -m benchmarks.agent qwen3.5-27b --contexts 32768 131072 --settings '{"quantization": "sym_int4"}'

Weights and prompts are random, and the prefix cache is on. Times are milliseconds. A token's time is the difference
between a long and a short run from the same cached prompts, and is refused if their cached tokens differ.
All figures come from one engine.

Drafts from random weights are never right, so their acceptance is scripted: of 4 drafts from the MTP head, so many
stand that steps give 5, 1, 3, 5 and 2 tokens in turn, 3.2 on average. Only the comparison is replaced. Every draft
pass, head and rollback runs. To check the plain figures, give --settings '{"speculative_config": {"method": "none"}}'.

  plain     a token, by the number of streams, with speculation off
  scripted  the same with scripted acceptance
  sampled   one scripted stream at temperature 0.7, alone and with top_p 0.8 and top_k 20
  grammar   one scripted stream inside the string argument of a required tool call
  rejected  `auto` when no draft is ever accepted, by the number of streams
  contexts  one stream at each context, scripted and plain
  cold      the first token of short prompts, with speculation off
  turns     the first token at each context, and of 100 more tokens on top of it, with speculation off
  drafting  the same with `auto`, the default, under which the drafter reads every prompt too
  copying   one plain stream, while pages are copied to host memory without a pause in every other spell of 16 steps
"""

import argparse
import json
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from benchmarks.copying import SPELL, copying_in_spells
from benchmarks.drafting import Script, Switch, acceptance_length, scripting
from benchmarks.shapes import SHAPES, write_shape, write_tokenizer
from xpuray import LLM, SamplingParams
from xpuray.hardware.cards import resolve_device
from xpuray.requests.constraining import PLAIN_REPLY, ReplyForm
from xpuray.text.conversation import Tool
from xpuray.text.dialect import find_dialect

WORKLOADS = ("plain", "scripted", "sampled", "grammar", "rejected", "contexts", "cold", "turns", "drafting", "copying")
NEED_DRAFTS = ("scripted", "sampled", "grammar", "rejected", "drafting", "profile")
DRAFTS, LENGTHS, REJECTED = 4, (5, 1, 3, 5, 2), (1, 1, 1, 1, 1)
COLD_PROMPTS, TURN, TURNS = (8, 64, 256, 2048), 100, 5
CALL_OPENING = 48  # tokens, within which the call has reached its argument
WRITE = Tool("write", parameters={"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]})

Figure = dict[str, Any]
Prompts = list[list[int]]


class Workloads:
    def __init__(self, llm: LLM, script: Script, arguments: argparse.Namespace) -> None:
        self._llm, self._script, self._arguments = llm, script, arguments
        self.switch = Switch(llm)
        self._rng = np.random.default_rng(0)
        self._cached: list[int] = []  # of each prompt in the last run
        auto = self.switch.started_with
        self.can_script = auto is not None and DRAFTS in auto.draft_lengths

    def plain(self) -> Iterator[Figure]:
        return self._by_streams("off")

    def scripted(self) -> Iterator[Figure]:
        return self._by_streams("mtp")

    def rejected(self) -> Iterator[Figure]:
        return self._by_streams("auto")

    def sampled(self) -> Iterator[Figure]:
        for sampling in ({"temperature": 0.7}, {"temperature": 0.7, "top_p": 0.8, "top_k": 20}):
            yield sampling | self._decode("mtp", self._prompts(1), **sampling)

    def grammar(self) -> Iterator[Figure]:
        """Random weights do not spell the tag that ends the argument."""
        dialect, special = find_dialect(None, "qwen3_coder", None), self._llm._input_processor.tokenizer.special_id
        form = ReplyForm(calls=dialect.calls_grammar([WRITE], parallel=True, special=special))
        yield self._decode("mtp", self._prompts(1), CALL_OPENING, form=form)

    def contexts(self) -> Iterator[Figure]:
        for context in self._arguments.contexts:
            history = self._prompts(1, context)
            for speculation in ("mtp", "off") if self.can_script else ("off",):  # the drafter must see the prompt
                yield {"context": context} | self._decode(speculation, history)

    def cold(self) -> Iterator[Figure]:
        label = self._use("off")
        for length in COLD_PROMPTS:
            first_ms = statistics.median(self._run_ms(self._prompts(1, length), 1) for _ in range(3))
            yield label | {"prompt": length, "first_ms": round(first_ms, 1)}

    def drafting(self) -> Iterator[Figure]:
        return self.turns("auto")

    def turns(self, speculation: str = "off") -> Iterator[Figure]:
        label = self._use(speculation)
        for context in self._arguments.contexts:
            [history] = self._prompts(1, context + TURNS * TURN)
            first_ms, *turns_ms = (self._run_ms([history[: context + turn * TURN]], 1) for turn in range(1 + TURNS))
            turn_ms = round(statistics.median(turns_ms), 1)
            yield label | {"context": context, "first_ms": round(first_ms), "turn_of_100_ms": turn_ms}

    def copying(self) -> Iterator[Figure]:
        label = self._use("off")
        with copying_in_spells(self.switch.engine) as spells:
            self._run_ms(self._prompts(1), max(self._arguments.output, 2 * SPELL) + 2)
        quiet_ms, copying_ms = (1e3 * statistics.mean(each) for each in (spells.quiet_s, spells.copying_s))
        figure = {"token_ms": round(quiet_ms, 3), "token_while_copying_ms": round(copying_ms, 3)}
        figure |= {"speed": round(quiet_ms / copying_ms, 3), "steps": [len(spells.quiet_s), len(spells.copying_s)]}
        yield label | figure | {"copied_gb_s": round(spells.num_bytes / sum(spells.copying_s) / 1e9, 2)}

    def profile(self) -> Iterator[Figure]:
        """A run of one token is subtracted, which leaves the prompt out."""
        label, prompts = self._use("mtp"), self._prompts(1)
        self._run_ms(prompts, 8)
        before, _ = self.switch.counts()
        times_us, calls = Counter[str](), Counter[str]()
        for sign, output in ((-1, 1), (1, 33)):
            with torch.profiler.profile() as profiler:
                self._run_ms(prompts, output)
            events = profiler.key_averages()
            for event in [each for each in events if each.device_type != torch.autograd.DeviceType.CPU] or events:
                times_us[event.key] += sign * (event.self_device_time_total or event.self_cpu_time_total)
                calls[event.key] += sign * event.count
        steps = self.switch.counts()[0] - before
        yield label | {"kernel": "all", "step_us": round(times_us.total() / steps), "calls": calls.total() // steps}
        for name, time_us in times_us.most_common(25):
            yield label | {"kernel": name[:100], "step_us": round(time_us / steps), "calls": round(calls[name] / steps)}

    def _by_streams(self, speculation: str) -> Iterator[Figure]:
        for streams in self._arguments.streams:
            yield {"streams": streams} | self._decode(speculation, self._prompts(streams))

    def _use(self, speculation: str) -> Figure:
        auto = self.switch.started_with
        if speculation == "off":
            self.switch.use(None)
            return {"speculation": speculation}
        fixed = replace(auto, widths=(1 + DRAFTS,), draft_lengths=(DRAFTS,), is_adaptive=False, match_lengths=None)
        self.switch.use(auto if speculation == "auto" else fixed)
        self._script.follow(REJECTED if speculation == "auto" else LENGTHS)
        return {"speculation": speculation, "acceptance": "scripted"}

    def _decode(self, speculation: str, prompts: Prompts, short: int = 1, **request: Any) -> Figure:
        label, output = self._use(speculation), self._arguments.output
        self._run_ms(prompts, 8, **request)  # the prefix cache now holds them
        times_ms, cached, counts = [], [], [self.switch.counts()]
        for length in (short + output, short):
            times_ms.append(self._run_ms(prompts, length, **request))
            cached.append(self._cached)
            counts.append(self.switch.counts())
        if cached[0] != cached[1]:
            advice = "Give the cache more room, or run fewer streams."
            totals = f"{sum(cached[0]):,} and {sum(cached[1]):,}"
            return label | {
                "refused": f"The two runs differ in their cached tokens, of which they had {totals}. {advice}"
            }
        figure = label | {"token_ms": round((times_ms[0] - times_ms[1]) / output, 3)}
        if speculation == "off":
            return figure
        in_long, in_short = np.diff(counts, axis=0)
        drafts, accepted = (in_long - in_short).tolist()
        drafted_steps = round(drafts / len(prompts))
        return figure | {"acceptance_length": acceptance_length(drafts, accepted), "drafted_steps": drafted_steps}

    def _prompts(self, count: int, length: int | None = None) -> Prompts:
        size = count, length or self._arguments.prompt
        return self._rng.integers(self.switch.engine.capacity.vocab_size, size=size).tolist()

    def _run_ms(self, prompts: Prompts, output: int, form: ReplyForm = PLAIN_REPLY, **sampling: float) -> float:
        """As `LLM.generate`, which takes no grammar of tool calls."""
        length = {"max_tokens": output, "ignore_eos": form.calls is None}
        params, driver = SamplingParams(**{"temperature": 0} | sampling, **length), self._llm._driver
        began = time.perf_counter()
        choices = [
            self._llm._input_processor.admit(ids, params, driver.capacity, None, form=form)[0] for ids in prompts
        ]
        driver.run(choices, lambda _: None)
        took_ms = 1e3 * (time.perf_counter() - began)
        assert [len(choice.token_ids) for choice in choices] == [output] * len(prompts)
        self._cached = [choice.num_cached_tokens for choice in choices]
        return took_ms


def measure(arguments: argparse.Namespace, folder: Path) -> Iterator[Figure]:
    names, began = arguments.only + ["profile"] * arguments.profile, time.perf_counter()
    if "grammar" in names:
        write_tokenizer(arguments.shape, folder)
    settings = {"load_format": "dummy", "skip_tokenizer_init": "grammar" not in names}
    settings |= {"max_num_seqs": max(arguments.streams), "max_model_len": max(arguments.contexts) + 4096}
    settings |= arguments.settings
    with (
        scripting(torch.device(resolve_device(settings.get("device", "auto"))), settings["max_num_seqs"]) as script,
        LLM(write_shape(arguments.shape, folder), **settings) as llm,
    ):
        workloads, start_s = Workloads(llm, script, arguments), round(time.perf_counter() - began)
        ready = workloads.switch.engine.ready
        about = {"shape": arguments.shape, **arguments.settings, "device": ready.device, "fallbacks": ready.fallbacks}
        yield {"workload": "start", **about, "start_s": start_s}
        for name in names:
            if name in NEED_DRAFTS and not workloads.can_script:
                yield {"workload": name, "skipped": f"This engine has no drafter for {DRAFTS} drafts."}
            else:
                yield from ({"workload": name} | figure for figure in getattr(workloads, name)())


def parse(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="run in this order")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 2, 4, 8, 32])
    parser.add_argument("--contexts", type=int, nargs="+", default=[32768])
    parser.add_argument("--prompt", type=int, default=512, help="tokens of each stream")
    parser.add_argument("--output", type=int, default=256, help="tokens that are timed")
    parser.add_argument("--profile", action="store_true", help="add the time of a scripted step, by kernel")
    parser.add_argument("--settings", type=json.loads, default={}, help="more settings, as a JSON object")
    return parser.parse_args(words)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for figure in measure(parse(), Path(folder)):
            print(json.dumps(figure), flush=True)


if __name__ == "__main__":
    main()
