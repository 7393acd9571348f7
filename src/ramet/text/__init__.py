"""Text to token ids and back: tokenizer, chat template, detokenizer and stop strings."""
