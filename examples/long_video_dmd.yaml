# The second stage of LongLive 2.0: the first stage's export learns to take four steps, from a file of prompts.
#   torchrun --nproc-per-node 8 -m halation train examples/long_video_dmd.yaml data.path=/data/prompts.txt
job: {path_local: runs/long-video-fast}
data:
  path: "???"
  size: 1280x704
  frames: 125 # 32 latent frames, in 4 blocks
  fps: 24
  global_batch_size: 16
model:
  kind: wan
  pretrained: exports/long-video # or LongLive's model.pt
  variant: wan22-ti2v-5b
  causal: {frames_per_block: 8, window_frames: 32, sink_frames: 8, shot_sink: true, shot_offset: 8}
  lora: {rank: 128}
  activation_checkpointing: {mode: auto}
objective: {kind: dmd}
optimizer: {lr: 1e-5, betas: [0, 0.999], grad_clip: 10, lr_multipliers: {critic.: 0.2}}
ema: {enabled: false}
trainer: {max_iter: 5000, save_iter: 250}
callbacks:
  mfu: {every_n: 20}
  video_preview: {every_n: 500}
