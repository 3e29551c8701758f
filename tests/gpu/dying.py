"""A vLLM worker that dies, once, when it should receive its second broadcast."""

import os
from pathlib import Path

from vllm.v1.worker import gpu_worker


class Worker(gpu_worker.Worker):
    broadcasts = 0

    def update_weights(self, update_info):
        self.broadcasts += 1
        if self.broadcasts == 2 and (fuse := Path(os.environ["WIRE_FUSE"])).exists():
            fuse.unlink()
            os._exit(1)
        super().update_weights(update_info)
