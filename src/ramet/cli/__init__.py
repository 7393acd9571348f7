"""The `ramet` command. Nothing here imports torch or Transformers until a model is needed."""
