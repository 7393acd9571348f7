"""What the manual's examples assume: models under the names that they use, files and a server."""

import json
import shutil

import pyarrow as pa
import pytest
import transformers
from pyarrow import parquet

from ramet import LLM, SamplingParams
from support.classifiers import save_classifier
from support.clusters import local_cluster
from support.eagle import PlainHead
from support.manual import PAGES, ROOT, examples, split_command
from support.models import edit_json, save_tiny_model
from support.servers import Server

SHAPE = {"vocab_size": 49_152, "hidden_size": 32, "max_position_embeddings": 8192}
TRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = ("MODEL", "HuggingFaceTB/SmolLM2-360M-Instruct", "Qwen/Qwen3-0.6B", "Qwen/Qwen3-8B")


@pytest.fixture(scope="module")
def models(smol_folder, tmp_path_factory):
    """By name. All have SmolLM2's tokenizer."""
    dense, mixture, classifier, head = map(tmp_path_factory.mktemp, ["model"] * 4)
    save_tiny_model("qwen3", dense, **SHAPE)
    save_tiny_model("qwen3-moe", mixture, **SHAPE)
    save_classifier("qwen3", classifier, 2, **SHAPE)
    for folder in (dense, mixture, classifier):
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(smol_folder / name, folder)
    edit_json(dense / "generation_config.json", max_new_tokens=16)  # Or it would never stop.
    PlainHead(transformers.AutoModelForCausalLM.from_pretrained(dense)).save(head)
    others = {"Qwen/Qwen3-30B-A3B": mixture, "path/to/classifier": classifier, "path/to/head": head}
    return dict.fromkeys([TRAINED, *TINY], dense) | others


@pytest.fixture(scope="module")
def inputs(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    documents = [{"_id": f"d{index}", "text": f"Document {index}."} for index in range(3)]
    texts = {
        "reviews.csv": "text\nA fine film.\n",
        "corpus.jsonl": "\n".join(map(json.dumps, documents)),
        "queries.jsonl": json.dumps({"_id": "q", "text": "Which one?"}),
        "bm25.run": "q Q0 d0 1 3 bm25\nq Q0 d1 2 2 bm25\nq Q0 d2 3 1 bm25\n",
        "qrels.tsv": "q\td1\t2\n",
        "qrels/test.tsv": "q\td1\t2\n",
    }
    for name in ("qrels", "questions", "bucket/in"):
        (folder / name).mkdir(parents=True)
    for name, text in texts.items():
        (folder / name).write_text(text)
    parquet.write_table(pa.table({"question": ["Why?"]}), folder / "questions/0.parquet")
    rows = [{"prompt": "A ramet is", "sampling_params": {"max_tokens": 8}}]
    parquet.write_table(pa.Table.from_pylist(rows), folder / "bucket/in/0.parquet")
    for rank in range(2):
        pool = {"data_parallel_rank": rank, "data_parallel_size": 2}
        with LLM(models["MODEL"], event_log=folder / "run.jsonl", **pool) as llm:
            llm.generate("A ramet is", SamplingParams(max_tokens=2))
    return folder


@pytest.fixture
def workspace(page, models, inputs, smol_folder, tmp_path, monkeypatch):
    """The current folder, in which each model's name is a path. The README gets the real one."""
    shutil.copytree(inputs, tmp_path, dirs_exist_ok=True)
    real = {TRAINED: smol_folder} if page.name == "README.md" else {}
    for name, folder in (models | real | {"examples": ROOT / "examples"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).symlink_to(folder)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    """One for all of the manual's `ramet serve` commands, with all of their flags."""
    flags = [flag for name in (TRAINED, *TINY) for flag in ("--served-model-name", name)]
    for page in PAGES:
        for line in (text for language, text in examples(page) if language == "sh"):
            if (words := split_command(line)[1])[:2] == ["ramet", "serve"]:
                flags += words[3:]
    with Server(models["MODEL"], tmp_path_factory.mktemp("server") / "log", *flags) as running:
        yield running


@pytest.fixture(scope="module")
def cluster():
    with local_cluster(gpus=0):
        yield
