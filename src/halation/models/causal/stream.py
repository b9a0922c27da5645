"""A clip of any length, made and decoded a block at a time."""

from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from numbers import Integral
from typing import Any

from torch import Tensor

from halation.data.order import derive_seed
from halation.data.rng import SampleRNG, starting_noise
from halation.data.shots import Cue, Shot, cue_of, last_mark, parse_shots
from halation.errors import HalationError
from halation.geometry import TEMPORAL_FACTOR, check_frames
from halation.limits import MAX_FRAMES
from halation.models.causal.model import BlockCausalModel
from halation.models.causal.rollout import Rollout
from halation.models.offload import release_checkpoints
from halation.models.parking import making_room
from halation.models.tasks import check_limits
from halation.models.text_conditioned import Generation
from halation.models.tokens import Inputs, Tokens, unpatchify
from halation.tokenizer.block_decoder import BlockDecoder

Prompts = str | Mapping[int, str]  # one, or each by the frame from which it holds

_PROMPT = "the prompt"


class BlockStream(Iterator[Tensor]):
    """It yields pixels, [3,T,H,W] in [-1, 1]. Between two blocks it leaves the model and PyTorch as it found them."""

    def __init__(self, model: BlockCausalModel, asked: Generation, switches: Mapping[int, str] | None = None) -> None:
        """`switches` has later prompts, each by its first block."""
        self._model, self.asked, self._switches = model, asked, dict(switches or {})
        self._shots, self._cut_block = parse_shots(_PROMPT, asked.prompt), 0
        self._span = TEMPORAL_FACTOR * model.causal.frames_per_block
        self._block = self._made = 0  # the next block, and the frames so far
        self._is_midway = False
        self._cuts: list[int] = []  # in latent frames
        self._rollout, self._decoder = Rollout(model, asked.recipe), BlockDecoder(model.tokenizer)

    @classmethod
    def start(
        cls, model: BlockCausalModel, task: str, prompts: Prompts, frames: int | None = None, **options: Any
    ) -> "BlockStream":
        """Check the call and announce its prompts, which needs no weights. The options are those of `resolve`."""
        check_limits(None, frames, None, model.config.most_frames())
        by_frame = prompts_by_frame(prompts)
        asked = model.resolve(task, by_frame.pop(0), frames=frames and min(check_frames(frames), MAX_FRAMES), **options)
        asked, switches = asked._replace(frames=frames or asked.frames), dict[int, str]()
        span = TEMPORAL_FACTOR * model.causal.frames_per_block
        if (last := last_mark(asked.prompt)) * (asked.fps or 1e9) >= asked.frames:
            raise HalationError(
                f"the prompt has a mark at {last:g} s, and {asked.frames} frames at {asked.fps:g} fps end before it; "
                "ask for more frames"
            )
        for frame, prompt in by_frame.items():
            block = -(-(frame + 3) // span)  # the first that begins at the frame or after it
            if block * span - 3 >= asked.frames or block in switches:
                why = "the prompt before it takes the same block" if block in switches else "the clip ends before that"
                raise HalationError(
                    f"the prompt at frame {frame} would begin with the block at frame {block * span - 3}, and {why}; "
                    "move it, or leave it out"
                )
            switches[block] = _plain(prompt)
            model.expect_prompt(_PROMPT, prompt)
        return cls(model, asked, switches)

    def switch(self, prompt: str, cut: bool = False) -> None:
        """Give the next block and all after it this prompt, in place of any that were planned."""
        self._model.expect_prompt(_PROMPT, Cue(_plain(prompt), cut).text)
        self._model.expect_prompt(_PROMPT, prompt)
        self._switches, self._cut_block = {self._block: prompt}, self._block * cut

    def __next__(self) -> Tensor:
        model, asked = self._model, self.asked
        if self._made == asked.frames:
            raise StopIteration
        if self._is_midway:
            raise HalationError("an error has left this stream's cache incomplete; start a new stream")
        self._is_midway = True
        start, cue = self._block * model.causal.frames_per_block, self._cue()
        self._cuts += [start] * cue.is_cut
        texts = [cue.text, *[asked.recipe.negative_prompt] * (asked.recipe.cfg_scale != 1)]
        model.embed_expected()
        with model.sampling():
            block = model.block_of(self._opening, start)
            branches = [model.with_prompt(block, _PROMPT, text, self._cuts) for text in texts]
            tokens = self._rollout.denoise(branches, partial(self._noise, block))
            latents = unpatchify(tokens["vision"], block.shapes[0], model.patch_size)
            with making_room(model, model.tokenizer_bytes(asked._replace(frames=self._span + 1), decoding=True)):
                pixels = model.decode(latents, self._decoder)[0, :, : asked.frames - self._made]
            self._block, self._made = self._block + 1, self._made + pixels.shape[1]
            if self._made < asked.frames:
                self._rollout.remember(branches, tokens)
            else:  # The next clip needs their memory.
                del self._rollout, self._decoder, self._opening
        self._is_midway = False
        return pixels

    def _cue(self) -> Cue:
        if self._block in self._switches:
            self._shots = [Shot(0, self._switches.pop(self._block))]
            return Cue(self._shots[0].prompt, 0 < self._block == self._cut_block)
        return cue_of(self._shots, self._block, self._model.causal.frames_per_block, self.asked.fps)

    @cached_property
    def _opening(self) -> Inputs:
        """Prepare the first blocks, which alone depend on a given frame."""
        model, asked, block = self._model, self.asked, self._model.causal.frames_per_block
        frames = -(-max(model.opening_frames, 1) // block) * block
        release_checkpoints(model.network)
        encoded = asked._replace(frames=model.tokenizer.get_pixel_num_frames(frames))
        batch, latents = model.request_batch(encoded._replace(prompt=""))
        with making_room(model, model.tokenizer_bytes(encoded, decoding=False) if model.end_frames else 0):
            return model.prepare(batch, latents, self._draws(0, 0)._replace(dropped=[False]))

    def _noise(self, block: Inputs, step: int) -> Tokens:
        return self._model.noise(block, self._draws(step, block.shapes[0].numel()))

    def _draws(self, step: int, length: int) -> SampleRNG:
        """A block's noise does not depend on the clip's length, so a longer clip continues a shorter one."""
        seed = derive_seed(self.asked.seed, self._block, step)
        return starting_noise([seed], self._model.chances, [length]).to(self._model.device)


def prompts_by_frame(prompts: Prompts) -> dict[int, str]:
    given: Any = {0: prompts} if isinstance(prompts, str) else prompts
    is_sound = isinstance(given, Mapping) and all(
        isinstance(frame, Integral) and int(frame) >= 0 and isinstance(text, str) for frame, text in given.items()
    )
    if not (is_sound and 0 in given):
        raise HalationError('a stream takes a prompt, or prompts by their first frames, such as {0: "...", 81: "..."}')
    return {int(frame): given[frame] for frame in sorted(given)}


def _plain(prompt: str) -> str:
    if not isinstance(prompt, str) or len(parse_shots(_PROMPT, prompt)) > 1:
        raise HalationError(f"a later prompt is plain text without marks of time, not {prompt!r}")
    return prompt
