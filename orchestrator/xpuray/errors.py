"""The errors that callers see."""


class RequestError(ValueError):
    """`param` names the field at fault, and `status` is the HTTP status to answer with."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code


class UnavailableError(RuntimeError):
    """No request can be taken now (HTTP 503). The message gives the cause."""


class StartError(RuntimeError):
    """The workers could not be started, for a reason other than the settings."""


class OverloadedError(RuntimeError):
    """The queue is full (HTTP 429)."""


def check_text(name: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"{name} has a lone surrogate at character {error.start}. Send valid text.", name) from None


def image_error(cause: str, code: str = "invalid_image") -> RequestError:
    """On its first words Claude Code drops the image from its history, and goes on."""
    return RequestError(f"Could not process image. {cause}", "messages", code=code)
