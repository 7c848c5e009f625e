"""From rewarded episodes to an optimiser step: advantages, packing into rows, logprobs, losses and gradients."""
