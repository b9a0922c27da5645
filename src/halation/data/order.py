"""Which sample, and which random numbers, each place in each step gets.

Both are functions of (seed, step, place), so nothing about them is saved, and neither a restart nor the way that a
batch is split can change them.
"""

import numpy as np

from halation.errors import HalationError

_SPLIT, _SHUFFLE, _TRAINING_NOISE, _HELD_OUT_NOISE = range(4)  # independent streams

Draw = tuple[int, int]  # a sample's index in the dataset, and the seed of its noise


def derive_seed(*keys: int) -> int:
    return int(np.random.SeedSequence(keys).generate_state(1, np.uint64)[0] >> np.uint64(1))


class SampleOrder:
    def __init__(self, samples: int, held_out: int | None, batch_size: int, seed: int) -> None:
        if held_out is None:
            held_out = min(samples // 20, 256)
        if held_out >= samples:
            raise HalationError(f"data.held_out is {held_out}, which leaves none of the {samples} samples to train on")
        # The split and its noise ignore the run's seed, so that held-out losses compare between runs.
        shuffled = np.random.default_rng(_SPLIT).permutation(samples)
        self.held_out = [(int(index), derive_seed(_HELD_OUT_NOISE, int(index))) for index in shuffled[:held_out]]
        self.training = shuffled[held_out:]
        self.batch_size, self._seed = batch_size, seed
        self._epoch, self._epoch_order = -1, self.training

    def draws(self, step: int) -> list[Draw]:
        """The global batch after `step` finished steps. Batches run on across epochs, so no sample is dropped."""
        draws = []
        for place in range(self.batch_size):
            epoch, position = divmod(step * self.batch_size + place, len(self.training))
            if epoch != self._epoch:
                shuffler = np.random.default_rng([_SHUFFLE, self._seed, epoch])
                self._epoch, self._epoch_order = epoch, shuffler.permutation(self.training)
            draws.append((int(self._epoch_order[position]), derive_seed(_TRAINING_NOISE, self._seed, step, place)))
        return draws
