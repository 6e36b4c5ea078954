"""How a build is to be run. Every loader takes these, so nothing heavy is imported here."""

from __future__ import annotations

import dataclasses

from pt2kit.errors import quote


@dataclasses.dataclass(frozen=True)
class RunnerOptions:
    """torch's own."""

    run_single_threaded: bool = False
    num_runners: int = 1
    device_index: int = -1
    use_stream_affinity: bool = False

    def __post_init__(self) -> None:
        if type(self.num_runners) is not int or self.num_runners < 1:
            raise ValueError(f"num_runners must be 1 or more, not {quote(self.num_runners)}")
        if self.run_single_threaded and self.num_runners != 1:
            raise ValueError("With run_single_threaded, num_runners must be 1")
        if type(self.device_index) is not int or not -1 <= self.device_index < 128:
            raise ValueError(f"device_index must be -1 or an index, not {quote(self.device_index)}")
