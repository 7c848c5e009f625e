"""From a data set to the prompts of a step: reading rows, the chat template, the order of tasks and the history."""
