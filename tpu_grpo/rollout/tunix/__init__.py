"""What makes an engine a Tunix rollout: text and padded arrays in and out."""
