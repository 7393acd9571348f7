"""The errors that Ramet raises on purpose."""


class RametError(Exception):
    """The base of every error whose message is meant for the user."""


class InvalidInputError(RametError, ValueError):
    """A prompt, setting or option was refused. The engine is as it was before."""


class ModelError(RametError):
    """A model is missing, damaged or unsupported, or does not fit the device."""


class EngineError(RametError, RuntimeError):
    """The engine is closed, or failed while it was running."""
