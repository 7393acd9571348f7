"""OpenAI, Cohere and SGLang wire formats: a body becomes a job, and its result becomes JSON."""
