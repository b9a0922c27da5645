# A policy on a CPU, from DROID episodes in LeRobot's layout. Its actions are counted from the present pose:
#   halation fit-tokenizer /data/droid --out runs/droid-tokenizer --size 48x24 --fps 5
#   halation train examples/droid_policy.yaml data.path=/data/droid
#   halation eval runs/droid-policy
job: {path_local: runs/droid-policy}
data:
  path: "???"
  size: 96x48
  frames: 13
  cache: runs/droid-latents
  robot:
    cameras: [observation.image.exterior_image_2_left]
    state: [observation.state.cartesian_position, observation.state.gripper_position]
    actions: [observation.state.cartesian_position, action.gripper_position]
    relative: [observation.state.cartesian_position, action.gripper_position=observation.state.gripper_position]
    history: 5
    segment_frames: 45  # only because one episode leaves no other to hold out
  held_out: 3
tokenizer: {path: runs/droid-tokenizer, dtype: float32}
model: {kind: mot, tasks: {actions_only: 1}}
trainer: {max_iter: 1000, logging_iter: 100, save_iter: 250}
