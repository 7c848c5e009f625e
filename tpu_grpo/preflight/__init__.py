"""`tpu-grpo preflight`: checks and measurements on the devices that are there, made with the trainer's own parts."""
