"""The logger that is told when a remote read takes a slower path."""

import logging

log = logging.getLogger("pt2kit.remote")
log.addHandler(logging.NullHandler())  # It prints only if the application sets logging up.
