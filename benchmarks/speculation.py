"""Time a lone request that repeats a passage with small edits, with and without suffix drafts.

python benchmarks/speculation.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import json
import time

from ramet import LLM, SamplingParams

PASSAGE = (
    "The ferry to the island leaves from the north pier on Monday at nine. Passengers should "
    "arrive twenty minutes early, because the ramp is raised well before the engines start. "
    "Bicycles travel free, but cars must be booked a day ahead at the harbour office. The crossing "
    "takes about an hour in calm weather, and the cafe on the upper deck serves soup, bread and "
    "coffee. On the island, a bus meets every boat and stops at the village, the lighthouse and "
    "the long beach. The last ferry back on Monday leaves at six, and anyone who misses it will "
    "have to stay at the inn, which has only eight rooms and fills quickly in summer."
)
REQUEST = f"{PASSAGE}\n\nCopy the text above word for word, but change Monday to Friday."
PARAMS = SamplingParams(temperature=0, max_tokens=140)


def measure(model: str, options: dict) -> tuple[float, str, float]:
    """The mean time of three runs, the text, and the tokens made in a step."""
    with LLM(model, **options) as llm:
        times = []
        for run in range(4):
            start = time.perf_counter()
            # Under one salt, a run would be drafted from the run before it.
            [result] = llm.chat(
                [{"role": "user", "content": REQUEST}], PARAMS, cache_salt=str(run), use_tqdm=False
            )
            times.append(time.perf_counter() - start)
        stats = llm.stats()
    return sum(times[1:]) / 3, result.outputs[0].text, stats.generated_tokens / stats.steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--draft-tokens", type=int, default=16)
    parser.add_argument("--options", type=json.loads, default={}, help="engine options, as JSON")
    arguments = parser.parse_args()

    config = {"method": "suffix", "num_speculative_tokens": arguments.draft_tokens}
    plain, text, _ = measure(arguments.model, arguments.options)
    drafted, drafted_text, rate = measure(
        arguments.model, arguments.options | {"speculative_config": config}
    )
    print(drafted_text)
    print(f"the texts are {'equal' if text == drafted_text else 'different'}")
    print(f"{plain:.3f} s without drafts, {drafted:.3f} s with: {plain / drafted:.2f}x")
    print(f"{rate:.1f} tokens a step")


if __name__ == "__main__":
    main()
