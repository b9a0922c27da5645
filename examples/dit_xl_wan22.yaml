# DiT-XL/2 at 512x512 on the published Wan 2.2 tokenizer, for one large GPU:
#   halation train examples/dit_xl_wan22.yaml data.path=/data/pictures
job: {path_local: runs/dit_xl_wan22}
data: {path: "???", size: 512x512, global_batch_size: 256, num_workers: 8}
tokenizer: {path: Wan-AI/Wan2.2-TI2V-5B-Diffusers}
model: {kind: dit, preset: XL, patch_size: 2, shift: 3, activation_checkpointing: {mode: selective}}
optimizer: {lr: 1e-4, warmup_steps: 1000}
trainer: {max_iter: 400000, grad_accum_iter: 8, logging_iter: 100, save_iter: 2000, compile: true}
callbacks:
  compile_tokenizer: {enabled: true}
  mfu: {every_n: 100}
  dit_image_sample: {every_n: 5000}
