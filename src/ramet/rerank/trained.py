"""Trained rerankers: how to recognise one, and the exact prompt that it was trained on."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ramet.api.errors import InvalidInputError
from ramet.models.checkpoint import read_json
from ramet.rerank.prompts import no_room
from ramet.rerank.search import Question
from ramet.rerank.settings import RerankSettings
from ramet.text.tokenizer import Tokenizer

_APPLICABLE_SETTINGS = ("trained", "instruction", "max_tokens_per_doc")


@dataclass(frozen=True, slots=True)
class Recipe:
    """Each piece is tokenised apart, as its makers do. Only the document's piece is ever cut."""

    name: str
    name_pattern: str
    signature: str  # Words of its prompt, by which its chat template is known.
    opening: tuple[str, ...]
    document: str
    ending: tuple[str, ...]
    yes: str
    no: str
    instruction_template: str = "{}"
    default_instruction: str = ""


RECIPES = (
    Recipe(
        name="qwen3-reranker",
        name_pattern=r"qwen3[-_ ]reranker",
        signature="Judge whether the Document meets the requirements",
        opening=(
            "<|im_start|>system\nJudge whether the Document meets the requirements based on the "
            'Query and the Instruct provided. Note that the answer can only be "yes" or "no".'
            "<|im_end|>\n<|im_start|>user\n",
        ),
        document="<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}",
        ending=("<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",),
        yes="yes",
        no="no",
        default_instruction=(
            "Given a web search query, retrieve relevant passages that answer the query"
        ),
    ),
    Recipe(
        name="mxbai-rerank-v2",
        name_pattern=r"mxbai[-_ ]rerank[-_ ](\w+[-_ ])?v2",
        signature="You are a search relevance expert",
        opening=(
            "<|im_start|>system\nYou are Qwen, created by Alibaba Cloud. You are a helpful "
            "assistant.<|im_end|>\n<|im_start|>user\n",
            "{instruction}query: {query}",
            "\n",
        ),
        document="document: {document}",
        ending=(
            "\n",
            "You are a search relevance expert who evaluates how well documents match search "
            "queries. For each query-document pair, carefully analyze the semantic relationship "
            "between them, then provide your binary relevance judgment (0 for not relevant, 1 for "
            "relevant).\nRelevance:",
            "<|im_end|>\n<|im_start|>assistant\n",
        ),
        yes="1",
        no="0",
        instruction_template="instruction: {}\n",
    ),
)


def choose_recipe(settings: RerankSettings, folder: Path, tokenizer: Tokenizer) -> Recipe | None:
    if settings.trained == "auto":
        recipe = _recognise(folder, str(tokenizer.pretrained.chat_template))
    else:
        recipe = next((recipe for recipe in RECIPES if recipe.name == settings.trained), None)
    if recipe and (unused := [n for n in settings.changed() if n not in _APPLICABLE_SETTINGS]):
        raise InvalidInputError(
            f"{recipe.name} has its own prompt and score, which leave no use for "
            f"{' or '.join(unused)}; set trained to none to prompt it like any other model"
        )
    return recipe


def _recognise(folder: Path, chat_template: str) -> Recipe | None:
    """By the folder's name, or for a folder that was renamed, by what its files call the model."""
    names = [folder.name, str(read_json(folder / "config.json").get("_name_or_path"))]
    real = folder.resolve()
    names.append(real.parents[1].name if real.parent.name == "snapshots" else real.name)
    if (card := folder / "README.md").is_file():
        names += re.findall(r"(?m)^# .*", card.read_text("utf-8", "replace"))[:1]
    for recipe in RECIPES:
        named = re.search(recipe.name_pattern, "\n".join(names), re.IGNORECASE)
        if named or recipe.signature in chat_template:
            return recipe
    return None


class TrainedPrompter:
    def __init__(self, tokenizer: Tokenizer, recipe: Recipe, instruction: str | None) -> None:
        self._tokenizer = tokenizer
        self._recipe = recipe
        given = instruction and recipe.instruction_template.format(tokenizer.escape(instruction))
        self._instruction = given or recipe.default_instruction
        self._ending = _joined(tokenizer.encode_escaped(recipe.ending))

    def encode(self, questions: Sequence[Question], rooms: Sequence[int]) -> list[list[int]]:
        recipe, encode = self._recipe, self._tokenizer.encode_escaped
        queries = dict.fromkeys(question.search.query for question in questions)
        openings = {
            query: _joined(encode([self._fill(piece, query) for piece in recipe.opening]))
            for query in queries
        }
        bodies = encode(
            [
                self._fill(recipe.document, asked.search.query, *asked.documents)
                for asked in questions
            ]
        )
        prompts = []
        for (search, _), body, room in zip(questions, bodies, rooms, strict=True):
            opening = openings[search.query]
            if len(body) > (left := room - len(opening) - len(self._ending)):
                if left <= len(encode([self._fill(recipe.document, search.query).rstrip()])[0]):
                    raise no_room(search, 1)
                del body[left:]
            prompts.append(opening + body + self._ending)
        return prompts

    def _fill(self, piece: str, query: str, document: str = "") -> str:
        escape = self._tokenizer.escape
        return piece.format(
            instruction=self._instruction, query=escape(query), document=escape(document)
        )


def _joined(pieces: list[list[int]]) -> list[int]:
    return [token_id for piece in pieces for token_id in piece]
