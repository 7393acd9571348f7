"""Times reranking from text against `score_labels` on the same prompts as token ids.

python benchmarks/rerank_text.py MODEL_FOLDER --tokenizer FOLDER
"""

import argparse
import json
import time
import warnings

import numpy as np

from ramet import LLM, Reranker
from ramet.rerank import RerankWarning

WORDS_PER_PASSAGE, WORDS_PER_QUERY = 72, 8


def make_text(tokenizer, queries, depth):
    """Sentences of the vocabulary's own words, with a rare word of several tokens now and then."""
    rng = np.random.default_rng(0)
    spelled = tokenizer.batch_decode([[token_id] for token_id in range(len(tokenizer))])
    words = [text[1:] for text in spelled if text[:1] == " " and text[1:].isalpha()]
    words = [word for word in words if word.isascii() and word.islower()]
    words += [first + second for first, second in rng.choice(words, (len(words) // 4, 2))]

    def sentence(length):
        ranks = (len(words) ** rng.random(length)).astype(int)  # Zipf's law.
        return " ".join(words[rank] for rank in ranks).capitalize()

    def passage():
        length = int(np.clip(rng.lognormal(np.log(WORDS_PER_PASSAGE), 0.4), 16, 400))
        return " ".join(sentence(min(12, left)) + "." for left in range(length, 0, -12))

    asked = [sentence(WORDS_PER_QUERY) + "?" for _ in range(queries)]
    return asked, [[passage() for _ in range(depth)] for _ in asked]


def record_prompts(llm, run):
    """The prompts and label tokens that `run` sends to the engine, in order."""
    requests, score_labels = [], llm.intake.score_labels

    def recording(*arguments):
        job = score_labels(*arguments)
        requests.extend(job.requests)
        return job

    llm.intake.score_labels = recording
    run()
    del llm.intake.score_labels
    return [request.prompt.tolist() for request in requests], requests[0].label_token_ids.tolist()


def seconds(llm, run):
    llm.reset_prefix_cache()
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def measure(llm, queries, depth, repeats):
    tokenizer, reranker = llm.get_tokenizer(), Reranker(llm, "yes_no")
    asked, passages = make_text(tokenizer, queries, depth)
    assert len({passage for listed in passages for passage in listed}) == queries * depth

    def from_text():
        reranker.rank_many(asked, passages)

    def from_ids():
        llm.score_labels(prompts, labels, use_tqdm=False)

    prompts, labels = record_prompts(llm, from_text)
    assert len(prompts) == queries * depth
    llm.score_labels(prompts[:200], labels, use_tqdm=False)
    times = np.array([(seconds(llm, from_text), seconds(llm, from_ids)) for _ in range(repeats)])
    text_s, ids_s = times.mean(axis=0)
    return {
        "queries": queries,
        "passage_tokens": round(np.mean([len(ids) for ids in tokenizer(passages[0]).input_ids])),
        "prompt_tokens": sum(map(len, prompts)),
        "text_s": round(text_s, 3),
        "ids_s": round(ids_s, 3),
        "ratio": round(text_s / ids_s, 3),
        "each_text_and_ids_s": times.round(3).tolist(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokenizer")
    parser.add_argument("--queries", type=int, default=43)
    parser.add_argument("--depth", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    warnings.simplefilter("ignore", RerankWarning)  # Random weights answer neither yes nor no.
    with LLM(given.model, tokenizer=given.tokenizer) as llm:
        results = []
        for queries, repeats in ((given.queries, given.repeats), (10 * given.queries, 1)):
            results.append(measure(llm, queries, given.depth, repeats))
            print(json.dumps(results[-1]), flush=True)
    growth = results[1]["text_s"] / results[0]["text_s"]
    print(f"ten times the queries take {growth:.2f} times as long")


if __name__ == "__main__":
    main()
