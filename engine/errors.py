"""The errors that Quire raises on purpose. Each message names the cause and what to do."""


class StartupError(RuntimeError):
    """The engine can't start with this model, configuration or machine."""


class RequestError(ValueError):
    """A request that can never work as written; `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextError(RequestError):
    """A request that needs more tokens than the model's context holds. Agents then shorten it."""

    def __init__(self, cause: str, param: str, needed: int, limit: int) -> None:
        # Clients recognise OpenAI's opening words.
        super().__init__(f"This model's maximum context length is {limit} tokens{cause}", param)
        self.cause = cause
        self.needed = needed
        self.limit = limit

    def __reduce__(self) -> tuple:
        return type(self), (self.cause, self.param, self.needed, self.limit)


class EngineError(RuntimeError):
    """A request was accepted and then failed, or the engine is gone."""


class GrammarError(EngineError):
    """The output can't be held to its grammar. Sending the request again is unlikely to help."""


class CrashError(EngineError):
    """The request crashed the workers while it ran alone. Sent again, it would crash others."""


class WeightsChangedError(EngineError):
    """The request began under other weights than this engine's, so it can't go on here."""


class UnknownAdapterError(EngineError):
    """The request names a LoRA adapter that this engine has not loaded."""


class AbortedError(EngineError):
    """A trainer aborted a request whose partial output is of no use. It may be sent again."""

    def __init__(self, message: str = "the request was aborted; send it again") -> None:
        super().__init__(message)


class IncompleteWeightsError(EngineError):
    """Some weights belong to no version, so nothing runs until an update has replaced them."""
