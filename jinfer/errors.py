"""The errors that a user can cause. Each message is one line that names the cause."""


class JinferError(Exception):
    """Something that jinfer was asked to do cannot be done."""


class ModelError(JinferError):
    """A model cannot be found, fetched, read or run."""


class HubDownError(ModelError):
    """The hub cannot be reached, or keeps answering that it is busy."""


class RequestError(JinferError, ValueError):
    """An option, a prompt or a conversation is not valid."""


class ContextError(RequestError):
    """A prompt leaves no room for a reply."""

    def __init__(self, prompt_tokens: int, context: int, advice: str = "raise ctx_size (-c)") -> None:
        super().__init__(prompt_tokens, context, advice)
        self.prompt_tokens = prompt_tokens
        self.context = context

    def __str__(self) -> str:
        # Clients know an overflow by the words "exceeds the available context size".
        return (
            f"the prompt ({self.prompt_tokens} tokens) exceeds the available context size ({self.context} tokens, "
            f"which must hold the reply too); {self.args[2]} or shorten it"
        )


class DeviceError(JinferError):
    """A device's driver has failed."""


class BusyError(JinferError):
    """The queue is full. The same request may succeed later."""


class UnavailableError(JinferError):
    """The model is still loading or cannot wake, or the engine has ended."""
