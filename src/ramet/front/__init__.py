"""What `LLM` and `AsyncLLM` share: calls become checked jobs, and step outputs become results."""
