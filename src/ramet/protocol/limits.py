"""What one request may ask for."""

from pydantic import PositiveInt

from ramet.api.settings import Settings

MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKENS = 1024
MAX_LABEL_IDS = 1024
MAX_ECHO_REPEATS = 2**20
MAX_MESSAGES = 16_384
MAX_TOKENIZE_CHARACTERS = 2**20  # Or 16 for each token of the context, if that is more.


class RequestLimits(Settings):
    max_n: PositiveInt = 128
    """The most samples that a request may ask for of each prompt."""

    max_documents: PositiveInt = 1000
    """The most documents in a rerank request, or items in a score request."""
