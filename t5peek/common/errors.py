"""The errors that users are meant to read."""

import errno
import os


class UserError(ValueError):
    """A mistake in a setting or an input. The message names the cause and the remedy."""


class NoCorrectAnswersError(UserError):
    """No question suits a study: the model gets none right, or none has a subject. A batch skips that study."""


class StorageError(UserError):
    """A disk or bucket failed. The same command resumes once that is fixed."""

    def __init__(self, action: str, cause: Exception) -> None:
        reason = " ".join(str(cause).split())[:300]
        if isinstance(cause, OSError) and isinstance(cause.errno, int):
            reason = os.strerror(cause.errno)
        else:  # TensorStore gives the system's message after a page of context
            messages = map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS))
            reason = next((message for message in messages if message in str(cause)), reason)
        super().__init__(f"{action}: {reason}. Fix that and start again; finished steps are kept.")
