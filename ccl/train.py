"""The file that `deepspeed` launches. It takes the flags of `ccl train`."""

import os
import sys

if __name__ == "__main__":
    if not __package__:  # run as a file, its own folder comes first on the path and could shadow libraries
        sys.path[0] = os.path.dirname(sys.path[0])  # noqa: PTH120

    from ccl.cli import main

    sys.exit(main(["train", *sys.argv[1:]]))
