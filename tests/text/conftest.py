import pytest
import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from ramet.text.tokenizer import Tokenizer

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "[INST]{{ message.role }}: {{ message.content | trim }}[/INST] {{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<think>{% endif %}"
)
CONTROLS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
LETTERS = ["▁", *map(chr, range(33, 127))]
# The last three can spell a control token from text, as real SentencePiece vocabularies can.
MERGES = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a"), ("s", ">"), ("<", "/"), ("</", "s>")]


def sentencepiece(kind):
    """A tokenizer in the style of Llama 2 ("legacy") or Mistral, with byte fallback."""
    pieces = list(dict.fromkeys(CONTROLS + BYTES + LETTERS + ["".join(pair) for pair in MERGES]))
    if kind == "unigram":
        model = models.Unigram([(piece, -1.0) for piece in pieces], 0, byte_fallback=True)
    else:
        vocabulary = {piece: index for index, piece in enumerate(pieces)}
        model = models.BPE(vocabulary, MERGES, unk_token="<unk>", byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    if kind == "legacy":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
    else:
        backend.normalizer = normalizers.NFKC()
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(CONTROLS)
    backend.add_tokens([AddedToken("<think>", normalized=kind != "legacy"), "ramet"])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


@pytest.fixture(scope="session", params=["byte-level", "metaspace", "legacy", "unigram"])
def pretrained(request):
    """Each has `<think>` as an added token that is not special, and "ramet" as an added word."""
    if request.param != "byte-level":
        return sentencepiece(request.param)
    smol = AutoTokenizer.from_pretrained(request.getfixturevalue("smol_folder"))
    smol.add_tokens([AddedToken("<think>", normalized=False), "ramet"])
    return smol


@pytest.fixture(scope="session")
def tokenizer(pretrained):
    return Tokenizer(pretrained)
