import logging
import os

from cpp.building import CACHE

os.environ["PT2KIT_CACHE"] = str(CACHE)

# One of its warnings is malformed, which pytest's log capture would turn into an error.
logging.getLogger("torch._export.serde.serialize").addFilter(lambda r: r.levelno >= logging.ERROR)
