"""What the objectives and streaming need of a block-causal family."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Literal

from halation.data import shots
from halation.data.batch import Cost, SampleShape
from halation.flops import Work
from halation.models.causal.config import CausalConfig
from halation.models.recipe import Recipe
from halation.models.text_conditioned import TextConditionedModel
from halation.models.tokens import Inputs, Prediction, Tokens

Sees = Literal["teacher_forced", "causal", "bidirectional"]  # the clean past, the noisy past, or the whole noisy clip


class BlockCausalModel(TextConditionedModel):
    """`predict` is teacher forcing, with `inputs.clean` as the past. A micro-batch has one shape."""

    causal: CausalConfig
    shift: float
    recipe: Recipe
    sees: Sees = "teacher_forced"  # Only a teacher or a critic has another.
    opening_frames = 0  # Sampling prepares at least so many latent frames. Later ones are given what the last is.

    @property
    def trains_on_given_frames(self) -> bool:
        return False

    @abstractmethod
    def block_of(self, inputs: Inputs, start: int) -> Inputs:
        """Return the inputs of the block that begins at this latent frame, which may lie past their end."""

    @abstractmethod
    def with_prompt(self, inputs: Inputs, name: str, text: str, cuts: Sequence[int] | None = None) -> Inputs:
        """Give all blocks of all samples this text. `cuts`, in latent frames, take the place of the captions' own."""

    @abstractmethod
    def new_cache(self) -> Any:
        """Return the memory of a clip that has no block yet."""

    @abstractmethod
    def step(self, block: Inputs, noisy: Tokens, sigma: float, cache: Any) -> Prediction:
        """Return the velocity of the next block, and leave the cache as it is."""

    @abstractmethod
    def remember(self, block: Inputs, clean: Tokens, cache: Any) -> Work:
        """Add a finished block to the cache."""

    @abstractmethod
    def scorers(self, source: str | None, sees: Sees | None) -> tuple["BlockCausalModel", "BlockCausalModel"]:
        """Return a critic and a frozen teacher, which take this model's inputs and start from the weights in `source`.

        By default those are the ones that this model starts from, and they see what they were trained to see.
        """

    def texts_of(self, name: str, caption: str) -> Sequence[str]:
        return shots.texts_of(shots.parse_shots(name, caption))

    def cost(self, sample: SampleShape) -> Cost:
        self.causal.check_filled(sample.name, self.tokenizer.get_latent_num_frames(sample.frames))
        return super().cost(sample)
