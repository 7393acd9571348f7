"""`ramet rerank`."""

import shutil

import ir_measures
import numpy as np
import pytest

from ramet import Reranker
from ramet.cli.main import main
from ramet.rerank import Hit, Ranking, RerankSettings
from ramet.rerank.evaluation import evaluate, parse_measures
from ramet.rerank.experiment import Experiment
from ramet.rerank.fusion import merge
from ramet.rerank.settings import RunOptions

DOCUMENTS = {
    "a": "Dogs bark.",
    "b": "",
    "c": "Air scatters.",
    "d": "Dogs bark.",
    "e": "E",
    "f": "F",
}
QUERIES = {"1": "Why is the sky blue?", "2": "Who barks?", "3": "Unjudged"}
FILES = {
    "corpus": "".join(f"{name}\t{text}\n" for name, text in DOCUMENTS.items()) + "z\tunused\n",
    "queries": "".join(f"{name}\t{text}\n" for name, text in QUERIES.items()),
    "run": "".join(
        f"{query} Q0 {name} {rank} {900 - rank} bm25\n"
        for query in QUERIES
        for rank, name in enumerate(DOCUMENTS, 1)
    ),
    "qrels": "1 0 c 2\n1 0 e 1\n2 0 d 2\n2 0 b 1\n",
}


@pytest.fixture
def rerank(tmp_path, capsys):
    def run(model, *flags, output="output", **changes):
        arguments = ["rerank", model, "--output", tmp_path / output, "--kv-cache-tokens", 2048]
        for name, text in (FILES | changes).items():
            if text is not None:
                (tmp_path / name).write_text(text)
                arguments += [f"--{name}", tmp_path / name]
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in [*arguments, *flags]])
        return exit_info.value.code, *capsys.readouterr()

    return run


def written(folder):
    run = {}
    for hit in ir_measures.read_trec_run(str(folder / "output")):
        run.setdefault(hit.query_id, {})[hit.doc_id] = hit.score
    return run


def assert_figures(table, folder):
    qrels = list(ir_measures.read_trec_qrels(str(folder / "qrels")))
    for name, *printed in map(str.split, table):
        measure = eval(name, dict(vars(ir_measures)))  # Each name is how Python spells it.
        runs = (ir_measures.read_trec_run(str(folder / file)) for file in ("run", "output"))
        assert printed == [f"{measure.calc_aggregate(qrels, run):.4f}" for run in runs]


@pytest.mark.parametrize("method", ["query_likelihood", "setwise"])
def test_the_written_run_and_the_printed_figures(rerank, chat_folder, chat_llm, tmp_path, method):
    flags = "--method", method, "--depth", 4, "--top-k", 2, "--lowercase-queries"
    code, out, err = rerank(chat_folder, *flags, "--measures", "nDCG@10 AP(rel=2)")
    assert code == 0 and "3/3" in err
    for query, scored in written(tmp_path).items():
        texts = list(DOCUMENTS.values())[:4]
        ranking = Reranker(chat_llm, method).rank(QUERIES[query].lower(), texts, top_k=2)
        expected = [texts[hit.index] for hit in ranking + ranking.rest] + ["E", "F"]
        assert [DOCUMENTS[name] for name in scored] == expected
        assert (np.diff(np.array(list(scored.values()), np.float32)) < 0).all()
    count, _, *table = out.splitlines()
    assert count == "judged queries: 2 of 3" and len(table) == 2
    assert_figures(table, tmp_path)


@pytest.mark.filterwarnings("default::ramet.rerank.RerankWarning")
def test_judged_only_and_warnings(rerank, chat_folder, tmp_path):
    changes = {"qrels": FILES["qrels"] + "9 0 a 1\n", "queries": "1\tWHY?\n2\tWHO?\n"}
    code, out, err = rerank(chat_folder, "--judged-only", **changes)
    assert code == 0 and list(written(tmp_path)) == ["1", "2"]
    assert "judged queries: 2 of 2" in out and "the run lacks: 1" in out
    assert_figures(out.splitlines()[-1:], tmp_path)
    assert "warning: the queries are in capitals" in err
    assert err.count("warning: the labels hold less than 1%") == 1


@pytest.mark.parametrize(
    ("flags", "changes", "message"),
    [
        ([], {"run": "1 a 1\n7 a 1\n"}, "run, line 2: query '7' is not in"),
        (["--depth", 1], {"run": "1 a 1\n1 y 2\n"}, "run, line 2: document 'y' is not in"),
        ([], {"corpus": FILES["corpus"] + "a\tx\n"}, "corpus, line 8: duplicate id 'a'"),
        ([], {"queries": FILES["queries"] + "1\tx\n"}, "queries, line 4: duplicate id '1'"),
        ([], {"queries": "1\t\n"}, "queries, line 1: query '1' is empty"),
        ([], {"qrels": "1 0 a 1\nbroken\n"}, "qrels, line 2: expected"),
        ([], {"qrels": "9 0 a 1\n"}, "judges none of the queries"),
        (["--corpus", "absent"], {}, "cannot read absent: No such file"),
        (["--judged-only"], {"qrels": None}, "need --qrels"),
        (["--measures", "nDGC@10"], {}, "cannot compute 'nDGC@10'"),
        (["--measures", "P"], {}, "cannot compute 'P'"),
        (["--measures", "P@"], {}, "cannot compute 'P@'"),
        (["--measures", "P@-1"], {}, "written like nDCG@10"),
        (["--measures", "P@10@5"], {}, "written like nDCG@10"),
        (["--measures", "P@0"], {}, "the cutoff must be 1 or more"),
        (["--measures", "ERR@20"], {"qrels": "1 0 a 5\n"}, "cannot compute 'ERR@20'"),
        (["--template", "{query}"], {}, "must hold {document}"),
        ([], {"output": "run"}, "is also an input"),
        ([], {"output": "absent/output"}, "is not a folder open to writing"),
        ([], {"output": "."}, "is not a regular file"),
    ],
)
def test_faults_are_reported_before_the_model_loads(rerank, tmp_path, flags, changes, message):
    code, out, err = rerank(tmp_path / "no-model", *flags, **changes)
    assert (code, out) == (2, "") and message in err
    assert not (tmp_path / "output").exists()


@pytest.mark.skipif(not shutil.which("perl"), reason="ir-measures computes these with Perl")
def test_measures_that_want_numbered_queries():
    measures = parse_measures(["ERR@20 nDCG(dcg='exp-log2')@10"])
    figures = evaluate(measures, {"sky": {"a": 4}}, {"sky": {"b": 2.0, "a": 1.0}})
    assert list(figures.values()) == pytest.approx([15 / 16 / 2, 1 / np.log2(3)], abs=1e-4)


def test_every_setting_is_a_flag(rerank):
    _, out, _ = rerank("model", "--help")
    assert {f"--{name.replace('_', '-')}" for name in RerankSettings.model_fields} <= {*out.split()}


def test_only_the_documents_to_rerank_are_held(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    experiment = Experiment(*(tmp_path / name for name in FILES), RunOptions(depth=2))
    assert list(experiment._documents) == ["a", "b"]


def ranking_of(*scores):
    hits = [Hit(index, score, 0.5) for index, score in enumerate(scores)]
    return Ranking(sorted(hits, key=lambda hit: -hit.score), 1, 0)


def test_fusion_adds_z_scores():
    first_stage, ranking = {"a": 30.0, "b": 20.0, "c": 10.0, "d": 9.0}, ranking_of(1.0, 3.0, 2.0)
    unit = 1.5**0.5
    fused = merge(first_stage, ranking, fuse=2)
    assert fused == pytest.approx({"a": unit, "b": unit, "c": -2 * unit, "d": -2 * unit - 1}, 1e-5)
    assert list(merge(first_stage, ranking, fuse=0)) == list("bcad")
    assert list(merge(first_stage, ranking, fuse=0.8)) == list("bacd")
    assert list(merge(first_stage, ranking_of(0.1, 0.1, 0.1), fuse=1)) == list("abcd")
    assert merge({"a": 5.0}, ranking_of(2.0), fuse=1) == {"a": 0.0}


@pytest.mark.parametrize("score", [0.0, -3e9, 17.0])
def test_ties_are_written_apart_even_in_float32(score):
    merged = merge(dict.fromkeys("abcde", 1e12), ranking_of(score, score, score), fuse=0)
    assert list(merged) == list("abcde")
    assert (np.diff(np.array(list(merged.values()), np.float32)) < 0).all()
