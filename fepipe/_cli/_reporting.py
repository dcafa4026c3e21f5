"""Write out the error that ended a command."""

import os
import traceback

from fepipe._core.files import is_library_file
from fepipe.compat._advice import add_advice
from fepipe.errors import FepipeError


def described(error: BaseException) -> str:
    """Show only the user's frames for fepipe's own errors, unless $FEPIPE_TRACEBACK is set, and all for any other."""
    add_advice(error)
    summary = traceback.TracebackException.from_exception(error)
    if isinstance(error, FepipeError) and not os.environ.get("FEPIPE_TRACEBACK"):
        link: traceback.TracebackException | None = summary
        while link is not None:
            link.stack[:] = [frame for frame in link.stack if not is_library_file(frame.filename)]
            link = link.__cause__ or link.__context__
    return "".join(summary.format())
