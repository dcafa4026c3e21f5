"""Try a training out, and find the bugs that raise no error.

The checks go by behaviour, so that functional calls and a user's own layers and losses are seen too. The range of a
prediction is found by driving the last layer's weights far out. The kind of a loss is found from the direction of its
gradient, also where a model calls it. What a prediction sees is found by changing single tokens. Dropout is whatever
zeroes other values with each random seed.
"""

# Whichever part is asked for first, fepipe's own checks are registered in one order, and before any of the user's.
from fepipe.debug._check import _loop_watch  # noqa: F401
