"""The Fréchet distance on DINOv2 features from real pictures to other real ones, a run's, and its untrained model's.

The sets and the noise are those of `halation eval`. The untrained model has the weights from which the run started.
"""

import argparse
from pathlib import Path

from halation.evaluate.features import Dinov2
from halation.evaluate.frechet import frechet_distance
from halation.evaluate.sets import Sampling, draw_real, generated_clips, real_clips, spread_frames
from halation.evaluate.subject import open_run
from halation.parallel.sharding import fill


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--num", type=int, default=200, help="samples in each set")
    parser.add_argument("--num-steps", type=int, default=25)
    parser.add_argument("--features", default="facebook/dinov2-small")
    args = parser.parse_args()

    subject, sampling = open_run(args.run), Sampling(cfg_scale=1.5, num_steps=args.num_steps, seed=0)
    model = subject.load_model()
    dinov2 = Dinov2(args.features, model.device)
    reals = draw_real(subject.dataset, 2 * args.num, sampling.seed)
    count = len(reals) // 2
    reference, others = dinov2(spread_frames(real_clips(reals[:count]))), reals[count : 2 * count]

    distances = {"real": frechet_distance(dinov2(spread_frames(real_clips(others))), reference)}
    distances["trained"] = frechet_distance(dinov2(spread_frames(generated_clips(model, others, sampling))), reference)
    fill(model.network, model.initial_weights(subject.config.job.seed))
    distances["untrained"] = frechet_distance(
        dinov2(spread_frames(generated_clips(model, others, sampling))), reference
    )

    print(f"{count} samples in each set, at step {subject.saved.step}")
    for name, distance in distances.items():
        print(f"{name}: {distance:.1f}")
    if not distances["real"] < distances["trained"] < distances["untrained"]:
        raise SystemExit("The distances are out of order.")


if __name__ == "__main__":
    main()
