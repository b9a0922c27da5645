# The first stage of LongLive 2.0: Wan 2.2 TI2V-5B learns to make a video block by block. Every clip needs 381 frames.
#   torchrun --nproc-per-node 8 -m halation train examples/long_video_teacher_forcing.yaml data.path=/data/clips
#   python -m halation export runs/long-video --out exports/long-video
job: {path_local: runs/long-video}
data:
  path: "???"
  size: 1280x704
  frames: 381 # 96 latent frames, in 12 blocks
  fps: 24
  windows: 4
  cache: runs/long-video-latents
  global_batch_size: 16
model:
  kind: wan
  variant: wan22-ti2v-5b
  causal: {frames_per_block: 8, window_frames: 32, sink_frames: 8, shot_sink: true, shot_offset: 8}
  token_budget: 84480 # one clip
  activation_checkpointing: {mode: auto}
objective: {kind: teacher_forcing}
optimizer: {lr: 1e-5, betas: [0, 0.999], grad_clip: 10}
parallel: {sequence_parallel_size: 4}
trainer: {max_iter: 600, validation_iter: 100, save_iter: 100}
callbacks:
  mfu: {every_n: 20}
