# Text to video on a CPU: a small OmniMoT learns a handful of captioned clips by heart. Fit the tokenizer first:
#   halation fit-tokenizer /data/clips --out runs/clips-tokenizer --size 64x48 --fps 8 --frames 5 --batch-size 10
#   halation train examples/mot_clips.yaml data.path=/data/clips
#   halation sample runs/clips --prompt "A caption of one of the clips" --out runs/clips/more
job: {path_local: runs/clips}
data: {path: "???", size: 64x48, frames: 17, fps: 8, windows: 2, cache: runs/clips-latents, global_batch_size: 8}
tokenizer: {path: runs/clips-tokenizer, dtype: float32}
model:
  kind: mot
  hidden_size: 128
  num_hidden_layers: 4
  num_attention_heads: 4
  num_key_value_heads: 2
  head_dim: 32
  intermediate_size: 384
optimizer: {lr: 3e-3, betas: [0.9, 0.99], warmup_steps: 50, decay_steps: 1000}
trainer: {max_iter: 1000, logging_iter: 100, save_iter: 500, precision: float32}
callbacks:
  mfu: {every_n: 500}
  video_preview: {every_n: 500}
