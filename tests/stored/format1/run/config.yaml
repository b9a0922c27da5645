job:
  path_local: /stored/run
  seed: 0
data:
  path: /stored/data
  size: 32x16
  frames: 1
  global_batch_size: 4
  num_workers: 0
  held_out: 1
tokenizer:
  path: /stored/tokenizer
  dtype: float32
  memory_budget_gib: 16.0
model:
  kind: dit
  preset: S
  depth: 1
  hidden_size: 8
  num_heads: 2
  patch_size: 2
  class_dropout: 0.1
  shift: 1.0
  activation_checkpointing:
    mode: none
optimizer:
  lr: 0.03
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.0
  warmup_steps: 0
  decay_steps: null
  final_lr_ratio: 0.1
  grad_clip: 1.0
trainer:
  max_iter: 2
  grad_accum_iter: 1
  logging_iter: 1
  validation_iter: 2
  save_iter: 2
  keep_last: 3
  max_skipped_steps: 5
  precision: float32
  compile: false
ema:
  enabled: true
  relative_width: 0.1
  decay: null
loggers:
  tensorboard:
    enabled: false
  wandb:
    enabled: false
    project: halation
    entity: null
    name: null
    mode: null
callbacks: {}
