"""Drafters: they guess the next tokens, which the scheduler may have the model verify."""
