"""Checks requests against an engine's limits, since the engine trusts what it is sent."""

from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from typing import Any

from ramet.api.errors import InvalidInputError
from ramet.api.messages import EngineLimits, Ints
from ramet.api.sampling import SamplingParams
from ramet.api.structured import StructuredOutputsParams
from ramet.engine.grammars import check_grammar
from ramet.front.prompts import Encode, read_ids

CheckGrammar = Callable[[StructuredOutputsParams, str], None]

_PRIORITY_RANGE = range(-(2**31), 2**31)
_CHARACTERS_PER_TOKEN = 16  # Far more than in ordinary text, which is therefore tokenised once.


def check_text_lengths(texts: Sequence[str], encode: Encode, limits: EngineLimits) -> None:
    """Refuses text that is far too long by its beginning: the whole could take many seconds."""
    for text in texts:
        size = _CHARACTERS_PER_TOKEN * limits.max_model_len
        while size < len(text):
            (ids,) = encode([text[:size]])
            if len(ids) > 2 * limits.max_model_len:
                raise InvalidInputError(
                    f"a prompt is too long: its first {size} characters have {len(ids)} tokens, "
                    f"and the context holds {limits.max_model_len} (max_model_len)"
                )
            size *= 2


def check_predicts_tokens(limits: EngineLimits, action: str) -> None:
    if limits.classes:
        raise InvalidInputError(
            f"the model is a classifier, so it cannot {action}; "
            "rerank with it, or give score_labels the numbers of its classes"
        )


def read_labels(ids: Any, limits: EngineLimits, spelled: bool) -> list[int]:
    """Token ids, or the numbers of a classifier's classes."""
    if spelled:
        check_predicts_tokens(limits, "score labels that are text")
    labels = read_ids(ids, limits.vocab_size, "label_token_ids")
    if limits.classes and max(labels) >= limits.classes:
        raise InvalidInputError(
            f"label_token_ids holds {max(labels)}, but the model is a classifier "
            f"with the classes 0 to {limits.classes - 1}"
        )
    return labels


def check_lengths(prompts: Sequence[Ints], limits: EngineLimits, *, generating: bool) -> None:
    if generating:
        check_predicts_tokens(limits, "generate")
    longest = limits.max_model_len - generating
    if max(map(len, prompts), default=0) <= longest:
        return
    index = next(index for index, prompt in enumerate(prompts) if len(prompt) > longest)
    if limits.kv_cache_tokens == limits.max_model_len:
        limit = f"the KV cache holds {limits.kv_cache_tokens} (kv_cache_tokens)"
    else:
        limit = f"the context holds {limits.max_model_len} (max_model_len)"
    room = ", including at least one to generate" if generating else ""
    raise InvalidInputError(
        f"prompt {index} is too long: it has {len(prompts[index])} tokens, and {limit}{room}"
    )


def read_params(
    given: Any, count: int, limits: EngineLimits, check_grammar: CheckGrammar = check_grammar
) -> list[SamplingParams]:
    """One `SamplingParams` for each prompt."""
    if not isinstance(given, Sequence):
        check_params(given, limits, "sampling_params", check_grammar)
        return [given] * count
    each = one_each(given, count, "sampling_params")
    checked, grammars = set(), set()

    def check_once(wanted: StructuredOutputsParams, name: str) -> None:
        if wanted not in grammars:  # A call may have more than `check_grammar` remembers.
            check_grammar(wanted, name)
            grammars.add(wanted)

    for index, params in enumerate(each):
        if id(params) not in checked:
            check_params(params, limits, f"sampling_params of prompt {index}", check_once)
            checked.add(id(params))
    return each


def check_params_type(params: Any, name: str) -> None:
    if not isinstance(params, SamplingParams):
        raise InvalidInputError(f"{name} must be a ramet.SamplingParams, not {params!r:.60}")


def check_params(
    params: SamplingParams,
    limits: EngineLimits,
    name: str,
    check_grammar: CheckGrammar = check_grammar,
) -> None:
    check_params_type(params, name)
    for field in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
        if ids := getattr(params, field):
            read_ids(ids, limits.vocab_size, f"{name}: {field}")
    for field in ("logprobs", "prompt_logprobs"):
        wanted = getattr(params, field) or 0
        if wanted > limits.max_logprobs:
            raise InvalidInputError(
                f"{name}: {field}={wanted} is above the engine's max_logprobs={limits.max_logprobs}"
            )
    if params.speculation_horizon and not limits.max_draft_tokens:
        raise InvalidInputError(
            f"{name}: speculation_horizon needs an engine with a speculative_config"
        )
    if params.structured_outputs:
        if not limits.eos_token_ids:
            raise InvalidInputError(
                f"{name}: structured_outputs needs a model with an end-of-sequence token"
            )
        check_grammar(params.structured_outputs, name)
    if params.min_tokens and params.allowed_token_ids:
        stops = {*params.stop_token_ids, *limits.eos_token_ids}  # Barred even with ignore_eos.
        if stops.issuperset(params.allowed_token_ids):
            raise InvalidInputError(
                f"{name}: min_tokens={params.min_tokens} cannot be met, "
                "because allowed_token_ids has only stop and end-of-sequence tokens"
            )


def read_priorities(given: Any, count: int) -> list[int]:
    """One priority for each prompt."""
    if isinstance(given, Iterable):
        return [_read_priority(value) for value in one_each(given, count, "priorities")]
    return [_read_priority(given)] * count


def _read_priority(value: Any) -> int:
    if not isinstance(value, Integral) or int(value) not in _PRIORITY_RANGE:
        raise InvalidInputError(f"priority must be a 32-bit integer, not {value!r:.60}")
    return int(value)


def check_cache_salt(cache_salt: Any) -> None:
    if cache_salt is not None and not (isinstance(cache_salt, str) and cache_salt):
        raise InvalidInputError(f"cache_salt must be a non-empty string, not {cache_salt!r:.60}")


def one_each(values: Iterable[Any], count: int, name: str) -> list[Any]:
    values = list(values)
    if len(values) != count:
        raise InvalidInputError(f"got {len(values)} {name} for {count} prompts")
    return values
