# An OmniMoT of Cosmos3 Super's size, from scratch at 720p. It is here to be planned, with or without data:
#   halation plan examples/cosmos3_super.yaml --hardware H100 --devices 1024
job: {path_local: runs/super}
data: {path: "???", size: "720", frames: 121, fps: 24, global_batch_size: 1024}
tokenizer: {path: Wan-AI/Wan2.2-TI2V-5B-Diffusers}
model: {kind: mot, preset: Super, token_budget: 32768, activation_checkpointing: {mode: full}}
optimizer: {lr: 1e-4, warmup_steps: 2000}
trainer: {max_iter: 100000}
callbacks:
  mfu: {every_n: 100}
