# Fashion-MNIST on a CPU, from Debian's dataset-fashion-mnist package. Fit the tokenizer first:
#   halation fit-tokenizer /usr/share/datasets/fashion-mnist --out runs/fashion-tokenizer --width 12 --steps 800
#   halation train examples/fashion_mnist.yaml
job: {path_local: runs/fashion}
data: {path: /usr/share/datasets/fashion-mnist, size: 32x32, global_batch_size: 64}
tokenizer: {path: runs/fashion-tokenizer, dtype: float32}
model: {kind: dit, hidden_size: 128, depth: 4, num_heads: 4, patch_size: 1}
optimizer: {lr: 2e-3, betas: [0.9, 0.99], warmup_steps: 100, decay_steps: 2400}
trainer: {max_iter: 2400, logging_iter: 100, validation_iter: 400, save_iter: 400, precision: float32}
callbacks:
  compile_tokenizer: {enabled: true}
  mfu: {every_n: 100}
  dit_image_sample: {every_n: 800, class_ids: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9], num_steps: 25}
