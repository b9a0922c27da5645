# A policy for examples/hidden_goal.py, in which every key that could be tuned has its default:
#   PYTHONPATH=examples python -m hidden_goal runs/hidden-goal-data
#   halation fit-tokenizer runs/hidden-goal-data --out runs/hidden-goal-tokenizer
#   halation train examples/hidden_goal.yaml
#   PYTHONPATH=examples halation eval runs/hidden-goal --env hidden_goal:HiddenGoal-v0 --episodes 100
job: {path_local: runs/hidden-goal}
data:
  path: runs/hidden-goal-data
  cache: runs/hidden-goal-latents
  size: 32x32
  frames: 9
  robot:
    cameras: [observation.images.front, observation.images.side]
    state: [observation.state]
tokenizer: {path: runs/hidden-goal-tokenizer}
model: {kind: mot, tasks: {actions_only: 1}}
trainer: {max_iter: 5000, logging_iter: 100}
callbacks:
  mfu: {every_n: 500}
