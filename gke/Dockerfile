# From the repository's root: docker build --platform linux/amd64 -f gke/Dockerfile -t IMAGE .
FROM python:3.12.12-slim-bookworm

ENV VIRTUAL_ENV=/opt/venv PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1
# `launch --pip` uses the pip that comes with this environment.
RUN python -m venv /opt/venv && pip install --no-cache-dir uv==0.13.15

# The pins are complete, and a resolver would refuse them: vllm-tpu asks for an older Qwix than Tunix needs.
# Bytecode is compiled now, since the trainer's user cannot write it.
COPY requirements/tpu.txt requirements/vllm.txt /opt/source/requirements/
RUN uv pip install --no-cache --no-deps --compile-bytecode \
    -r /opt/source/requirements/tpu.txt -r /opt/source/requirements/vllm.txt

COPY pyproject.toml README.md /opt/source/
COPY configs /opt/source/configs
COPY tpu_grpo /opt/source/tpu_grpo
RUN uv pip install --no-cache --no-deps /opt/source

RUN useradd --create-home --uid 1000 trainer
# The wheel leaves the benchmarks out, so `python -m benchmarks.speed` finds them in the working folder.
COPY --chown=1000 benchmarks /home/trainer/benchmarks
WORKDIR /home/trainer
USER 1000
CMD ["tpu-grpo", "--help"]
