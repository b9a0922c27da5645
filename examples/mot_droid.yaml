# A robot policy and world model on a CPU, from DROID episodes in LeRobot's layout. Fit the tokenizer first:
#   halation fit-tokenizer /data/droid --out runs/droid-tokenizer --size 48x24 --fps 5
#   halation train examples/mot_droid.yaml data.path=/data/droid
#   halation eval runs/droid --no-frechet
job: {path_local: runs/droid}
data:
  path: "???"
  size: 96x48
  frames: 13  # five of history, and then eight actions
  cache: runs/droid-latents
  robot:
    cameras: [observation.image.exterior_image_2_left]
    actions: [observation.state.cartesian_position, action.gripper_position]
    # This episode's gripper has no state on record, so the command before takes its place.
    state: [observation.state.cartesian_position, last.action.gripper_position]
    relative: [observation.state.cartesian_position, action.gripper_position]
    history: 5
    segment_frames: 45  # only because one episode leaves no other to hold out
  held_out: 3
  global_batch_size: 16
tokenizer: {path: runs/droid-tokenizer, dtype: float32}
model:
  kind: mot
  hidden_size: 96
  num_hidden_layers: 3
  num_attention_heads: 4
  num_key_value_heads: 2
  head_dim: 24
  intermediate_size: 256
  tasks: {actions_only: 4, forward_dynamics: 1, inverse_dynamics: 1}
optimizer: {lr: 3e-3, betas: [0.9, 0.99], warmup_steps: 50, decay_steps: 1000}
trainer: {max_iter: 1000, logging_iter: 100, validation_iter: 250, save_iter: 500, precision: float32}
callbacks:
  mfu: {every_n: 500}
