"""Embeds texts of mixed length with sentence-transformers, with `LLM.embed` and over HTTP: one JSON line for each.

    python -m benchmarks.embeddings sentence-transformers/all-MiniLM-L6-v2
    python -m benchmarks.embeddings bge-large --dtype float16 --runs 3

`bge-large` is that model's shape with random weights. The texts are prose, from 4 words to about the model's limit,
with as many in each doubling of the length. All three get the same texts and dtype, and their times include tokenizing.
Where sentence-transformers is missing, `--baseline transformers` batches as it does: 32 texts, sorted and padded.
"""

import argparse
import base64
import json
import math
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import torch
from tokenizers import BertWordPieceTokenizer
from transformers import AutoModel, AutoTokenizer, BertConfig, BertModel, PreTrainedTokenizerFast

from benchmarks.server import serving
from xpuray import LLM
from xpuray.hardware.cards import resolve_device
from xpuray_worker.config import EngineConfig
from xpuray_worker.device import open_device
from xpuray_worker.loading.checkpoint import locate
from xpuray_worker.loading.pooling import find_pooler

SHAPES = {
    "bge-large": {"num_hidden_layers": 24, "hidden_size": 1024, "num_attention_heads": 16, "intermediate_size": 4096},
    "toy": {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 128},
}
_PROSE = Path(__file__).with_name("perplexity.txt")
_FEWEST_WORDS, _WORDS_PER_TOKEN = 4, 0.7
_POSITIONS = 512  # of the shapes above
_BASELINE_BATCH = 32
_CPU_WARM_UP_TEXTS = 32  # a GPU gets all, as its libraries choose a kernel for each new shape
_REQUEST_DEADLINE_S = 600

Embed = Callable[[list[str]], Any]  # gives [texts, size], as an array or as lists


def make_texts(count: int, max_tokens: int) -> list[str]:
    words, rng = _PROSE.read_text().split(), random.Random(0)
    bounds = math.log(_FEWEST_WORDS), math.log(min(_WORDS_PER_TOKEN * max_tokens, len(words) / 2))
    lengths = [round(math.exp(rng.uniform(*bounds))) for _ in range(count)]
    return [" ".join(words[rng.randrange(len(words) - length) :][:length]) for length in lengths]


def write_model(shape: str, folder: Path) -> None:
    """With random weights, and a tokenizer whose words are those of the texts."""
    torch.manual_seed(0)
    config, pieces = BertConfig(**SHAPES[shape]), BertWordPieceTokenizer()
    BertModel(config).half().save_pretrained(folder)
    pieces.train([str(_PROSE)], min_frequency=1, show_progress=False)
    BertWordPieceTokenizer(pieces.get_vocab()).save(file := str(folder / "tokenizer.json"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=file, pad_token="[PAD]", model_max_length=_POSITIONS)
    tokenizer.save_pretrained(folder)
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(paths.items())
    ]
    pooling = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    (folder / "1_Pooling").mkdir()
    for name, content in {
        "modules.json": modules,
        "sentence_bert_config.json": {"max_seq_length": _POSITIONS},
        "1_Pooling/config.json": {"word_embedding_dimension": config.hidden_size, **pooling},
    }.items():
        (folder / name).write_text(json.dumps(content))


@contextmanager
def with_sentence_transformers(folder: Path, arguments: argparse.Namespace) -> Iterator[Embed]:
    from sentence_transformers import SentenceTransformer  # the other baseline is for a machine without it

    options = {"dtype": getattr(torch, arguments.dtype)}
    yield SentenceTransformer(str(folder), device=arguments.device, model_kwargs=options).encode


@contextmanager
def with_transformers(folder: Path, arguments: argparse.Namespace) -> Iterator[Embed]:
    if arguments.model not in SHAPES:
        raise SystemExit(f"--baseline transformers pools only as {' and '.join(SHAPES)} do. Leave it out.")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModel.from_pretrained(folder, dtype=getattr(torch, arguments.dtype)).to(arguments.device)

    @torch.inference_mode()
    def embed(texts: list[str]) -> Any:
        order, vectors = np.argsort([-len(text) for text in texts]), []
        for start in range(0, len(texts), _BASELINE_BATCH):
            batch = [texts[index] for index in order[start : start + _BASELINE_BATCH]]
            inputs = tokenizer(batch, padding=True, truncation=True, return_tensors="pt").to(arguments.device)
            vectors.append(torch.nn.functional.normalize(model(**inputs).last_hidden_state[:, 0]).cpu())
        return torch.cat(vectors).float().numpy()[np.argsort(order)]

    yield embed


@contextmanager
def offline(folder: Path, arguments: argparse.Namespace) -> Iterator[Embed]:
    with LLM(str(folder), device=arguments.device, dtype=arguments.dtype, **arguments.settings) as llm:
        options = {"truncate_prompt_tokens": -1, "use_tqdm": False}
        yield lambda texts: [each.outputs.embedding for each in llm.embed(texts, **options)]


@contextmanager
def over_http(folder: Path, arguments: argparse.Namespace) -> Iterator[Embed]:
    """In base64, as OpenAI's client asks by default."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in arguments.settings.items()]
    with (
        serving([folder, "--device", arguments.device, "--dtype", arguments.dtype, *flags], arguments.port) as (url, _),
        httpx.Client(base_url=url, timeout=_REQUEST_DEADLINE_S, trust_env=False) as client,
        ThreadPoolExecutor(arguments.clients) as clients,
    ):

        def ask(texts: list[str]) -> list[Any]:
            body = {"model": str(folder), "input": texts, "encoding_format": "base64", "truncate_prompt_tokens": -1}
            rows = client.post("/v1/embeddings", json=body).raise_for_status().json()["data"]
            return [np.frombuffer(base64.b64decode(row["embedding"]), np.float32) for row in rows]

        def embed(texts: list[str]) -> Any:
            size = arguments.request_size
            answers = clients.map(ask, [texts[start : start + size] for start in range(0, len(texts), size)])
            return [vector for answer in answers for vector in answer]

        yield embed


BASELINES = {"sentence-transformers": with_sentence_transformers, "transformers": with_transformers}
OURS = {"offline": offline, "http": over_http}


def measure(arguments: argparse.Namespace, scratch: Path) -> Iterator[dict[str, Any]]:
    """Each way is held against those before it for speed, and against the baseline for its vectors."""
    if arguments.model in SHAPES:
        write_model(arguments.model, scratch)
    config = EngineConfig(model=str(scratch) if arguments.model in SHAPES else arguments.model)
    folder, device = locate(config.model, None, weights=True), open_device(arguments.device, 0)
    if (pooler := find_pooler(folder, config)) is None:
        raise SystemExit(f"{arguments.model} generates text. Name a model that embeds.")
    texts = make_texts(arguments.texts, most := pooler.max_length or _POSITIONS)
    tokens = sum(map(len, AutoTokenizer.from_pretrained(folder)(texts, truncation=True, max_length=most).input_ids))
    yield {"device": device.name, "dtype": arguments.dtype, "texts": len(texts), "tokens": tokens}

    ways = {arguments.baseline: BASELINES[arguments.baseline]} | {name: OURS[name] for name in arguments.only}
    rates, standard = {}, None
    for name, way in ways.items():
        with way(folder, arguments) as embed:
            embed(texts[:_CPU_WARM_UP_TEXTS] if arguments.device == "cpu" else texts)
            times_s, vectors = _time(embed, texts, arguments.runs)
        del embed
        device.release_memory()
        ratios = {f"times_{other}": round(1 / statistics.median(times_s) / rate, 3) for other, rate in rates.items()}
        rates[name], standard = 1 / statistics.median(times_s), vectors if standard is None else standard
        figures = {"texts_s": round(len(texts) * rates[name], 1), "runs_s": [round(each, 3) for each in times_s]}
        yield {"way": name, **figures, **ratios, "largest_error": float(np.abs(vectors - standard).max())}


def _time(embed: Embed, texts: list[str], runs: int) -> tuple[list[float], Any]:
    times_s = []
    for _ in range(runs):
        start = time.perf_counter()
        vectors = embed(texts)
        times_s.append(time.perf_counter() - start)
    return times_s, np.asarray(vectors, np.float32)


def parse(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help=f"a folder, a name on the hub, or one of {', '.join(SHAPES)}")
    parser.add_argument("--texts", type=int, default=2000)
    parser.add_argument("--runs", type=int, default=1, help="the median counts")
    parser.add_argument("--device", type=resolve_device, default="auto")
    parser.add_argument("--dtype", choices=("float32", "float16", "bfloat16"), default="float32")
    parser.add_argument("--baseline", choices=BASELINES, default="sentence-transformers")
    parser.add_argument("--only", nargs="+", choices=OURS, default=list(OURS))
    parser.add_argument("--settings", type=json.loads, default={}, help="more settings, as a JSON object")
    parser.add_argument("--request-size", type=int, default=128, help="texts in a request")
    parser.add_argument("--clients", type=int, default=4, help="requests at a time")
    parser.add_argument("--port", type=int, default=8000)
    return parser.parse_args(words)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for figures in measure(parse(), Path(scratch)):
            print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
