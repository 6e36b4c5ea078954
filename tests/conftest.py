import logging
import os

import torch
from cpp.building import CACHE

os.environ["PT2KIT_CACHE"] = str(CACHE)
os.environ.pop("PT2KIT_CACHE_DIR", None)

# There is a worker for each core, and idle threads of torch's would spin on the others' cores.
torch.set_num_threads(int(os.environ.setdefault("OMP_NUM_THREADS", "1")))

# One of its warnings is malformed, which pytest's log capture would turn into an error.
logging.getLogger("torch._export.serde.serialize").addFilter(lambda r: r.levelno >= logging.ERROR)
