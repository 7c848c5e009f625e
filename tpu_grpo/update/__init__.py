"""From rewarded episodes to an optimiser step: advantages, packing, logprobs, losses and gradients."""
