# The toy learns two things at once: to answer "c4=" with "cccc", and "abc=" with its last letter.
# Each is a source with its own columns, prompt and reward, and is judged on tasks of its own that it never trains on.
model:
  name: toy
data:
  sources:
    - name: repeat
      path: data/repeat.jsonl
      weight: 3
      rewards: [data/repeat.py:closeness]
    - name: last-letter
      path: data/words.csv
      weight: 1
      prompt_column: word
      answer_column: last
      system_prompt: "8"
      rewards: [data/words.py:is_the_letter]
rollout:
  max_prompt_tokens: 8
  max_completion_tokens: 8
train:
  steps: 300
  prompts_per_step: 8
  learning_rate: 2.0e-3
  warmup_steps: 10
eval:
  every: 50
  sets:
    - {name: repeat, source: repeat, holdout: 8}
    - {name: words, source: last-letter, holdout: 24, temperature: 0}
run:
  checkpoint_every: 100
