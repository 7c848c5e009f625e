"""`python -m tpu_grpo`, the same as `tpu-grpo`."""

from tpu_grpo.cli import run

if __name__ == "__main__":
    run()
