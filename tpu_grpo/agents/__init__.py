"""All that speaks OpenAI's API: the trainer's endpoint, the agents' processes, and the recording proxy."""
