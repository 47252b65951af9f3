"""What the library raises and warns with."""


class AccelDetrError(Exception):
    """A problem that the user can fix. The message names the cause and the fix."""


class InputError(AccelDetrError, ValueError):
    """A value, file or URL cannot be used."""


class UnsupportedModelError(AccelDetrError, ValueError):
    """The model is not one that `optimize` can work on."""


class BackendUnavailableError(AccelDetrError, RuntimeError):
    """The backend that was asked for is unknown or cannot run here."""


class KernelError(AccelDetrError, RuntimeError):
    """A native kernel cannot be built, loaded or launched."""


class Notice(UserWarning):
    """A speed option or a processor's setting was not applied as it was given. The results are still right."""


def one_line(error: BaseException) -> str:
    """Return the first line of another library's error, for use inside our own messages."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
