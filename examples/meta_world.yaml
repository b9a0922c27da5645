# A policy that opens Meta-World's drawer, wherever it stands. docs/robots.md explains each step:
#   PYTHONPATH=examples python -m meta_world runs/meta-world-data
#   halation fit-tokenizer runs/meta-world-data --out runs/meta-world-tokenizer
#   halation train examples/meta_world.yaml
#   PYTHONPATH=examples halation eval runs/meta-world --env meta_world:Cameras/drawer-open-v3
job: {path_local: runs/meta-world}
data:
  path: runs/meta-world-data
  cache: runs/meta-world-latents
  size: 48x48
  frames: 9
  robot:
    cameras: [observation.images.top, observation.images.wrist]
    state: [observation.state]
tokenizer: {path: runs/meta-world-tokenizer}
model: {kind: mot, tasks: {actions_only: 1}}
trainer: {max_iter: 3000, logging_iter: 100}
callbacks:
  mfu: {every_n: 500}
