"""Try a definition out, and find the bugs that raise no error."""

# Whichever part is asked for first, fepipe's own checks are registered in one order, and before any of the user's.
from fepipe.debug._check import _loop_watch  # noqa: F401
