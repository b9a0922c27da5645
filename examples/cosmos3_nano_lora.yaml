# LoRA on the generation tower of Cosmos3 Nano, from a folder of captioned clips:
#   halation train examples/cosmos3_nano_lora.yaml data.path=/data/clips
job: {path_local: runs/cosmos3}
data: {path: "???", size: "480", frames: 49, fps: 24, windows: 4, cache: runs/cosmos3-latents, global_batch_size: 8}
model:
  kind: mot
  pretrained: nvidia/Cosmos3-Nano
  lora: {rank: 32}
  activation_checkpointing: {mode: full}
optimizer: {lr: 1e-4, warmup_steps: 50}
trainer: {max_iter: 2000, validation_iter: 250, save_iter: 250}
callbacks:
  mfu: {every_n: 50}
  video_preview: {every_n: 500, cfg_scale: 5}
