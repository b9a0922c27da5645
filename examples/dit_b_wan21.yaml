# DiT-B/2 at 256x256 on the published Wan 2.1 tokenizer, for one GPU:
#   halation train examples/dit_b_wan21.yaml data.path=/data/pictures
job: {path_local: runs/dit_b_wan21}
data: {path: "???", size: 256x256, global_batch_size: 256, num_workers: 8}
tokenizer: {path: Wan-AI/Wan2.1-T2V-1.3B-Diffusers}
model: {kind: dit, preset: B, patch_size: 2}
optimizer: {lr: 1e-4, warmup_steps: 1000}
trainer: {max_iter: 400000, grad_accum_iter: 4, logging_iter: 100, save_iter: 2000, compile: true}
callbacks:
  compile_tokenizer: {enabled: true}
  mfu: {every_n: 100}
  dit_image_sample: {every_n: 5000}
