"""The files of a retrieval experiment: texts, runs and judgements."""
