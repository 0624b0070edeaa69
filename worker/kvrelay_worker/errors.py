"""The worker's own errors. A client's mistakes are kvrelay.errors; a peer's faults are kvrelay_common.faults."""


class ModelError(Exception):
    """The model cannot be found, converted or loaded as asked. The message is for the operator."""


class TooLargeError(ModelError):
    """The model does not fit in the memory that is free now."""


class EngineError(Exception):
    """llama.cpp failed a call, or a call was stopped because llama.cpp would abort on it."""


class UnfitError(Exception):
    """This process can no longer be trusted with any request, and must leave service."""


class FileChangedError(UnfitError):
    """One of the model's files was written to after it was loaded."""
