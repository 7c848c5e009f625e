"""`python -m tpu_grpo.train [CONFIG] [key=value ...]`, the same as `tpu-grpo train`."""

import sys

from tpu_grpo.cli import run

if __name__ == "__main__":
    run(["train", *sys.argv[1:]])
