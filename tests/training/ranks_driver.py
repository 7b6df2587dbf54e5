"""Runs several `ccl` commands in one launch, since starting the ranks takes longer than a tiny training."""

import json
import os
import sys

from ccl.cli import main

if __name__ == "__main__":
    if "SHARE_ONE_GPU" in os.environ:  # NCCL refuses two ranks on one card, and gloo does not
        import torch.distributed

        os.environ["LOCAL_RANK"] = "0"
        torch.distributed.init_process_group("gloo")
    for arguments in json.loads(sys.argv[-1]):
        assert main(arguments) == 0, arguments
