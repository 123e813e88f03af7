"""The exception that edgekit raises for an error that the user can correct."""

from edgekit.redaction import redact_text


class EdgekitError(Exception):
    """An error with its `cause` and a `remedy`. Credentials in any URL in either are redacted."""

    def __init__(self, cause: str, remedy: str) -> None:
        self.cause = redact_text(cause)
        self.remedy = redact_text(remedy)
        super().__init__(self.cause, self.remedy)

    def __str__(self) -> str:
        return f"{self.cause}\n{self.remedy}"


def create_write_error(path: object, error: OSError) -> EdgekitError:
    """Return the error to raise when writing to `path` failed with `error`."""
    return EdgekitError(
        f"Cannot write {path}: {error.strerror or error}.",
        "Choose a path in a writable directory, on a disk with free space.",
    )
