"""What the server of `forked` imports. Nothing here starts JAX's backend, so each process can choose its devices."""

import gc
import importlib
import os

from tpu_grpo.rollout.vllm import install

gc.disable()
_before = set(os.environ)
os.environ["VLLM_LOGGING_LEVEL"] = "ERROR"  # as the command sets it, before vLLM reads it
install.prepare()

for _name in (
    *("tunix.rl.rl_cluster", "tunix.models.qwen3.params", "orbax.checkpoint", "qwix", "scipy.special"),
    *("transformers.models.auto.configuration_auto", "transformers.models.auto.tokenization_auto"),
    *("vllm.platforms", "tunix.rl.rollout.vllm_rollout", "tpu_inference.worker.tpu_worker"),
    "tests.support",
):
    importlib.import_module(_name)

VARIABLES = {name: os.environ[name] for name in os.environ.keys() - _before}
"""Those that the imports added."""

gc.freeze()  # a collection in a child would copy every page of the libraries
gc.set_threshold(100_000)
gc.enable()
