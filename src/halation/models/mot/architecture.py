"""Everything that fixes the layers of an OmniMoT."""

from dataclasses import dataclass

from halation.data.batch import DataFacts
from halation.errors import HalationError
from halation.flops import OmniMoTModelDescriptor
from halation.models.mot.config import MoTConfig
from halation.models.mot.language_model import LanguageModel
from halation.models.mot.samples import SampleEncoder
from halation.models.mot.tokens import PATCH


@dataclass(frozen=True)
class Architecture(OmniMoTModelDescriptor):
    rope_theta: float = 5e6
    rope_frequencies: tuple[float, ...] | None = None  # in place of theta's, where a language model rescales them
    rms_norm_eps: float = 1e-6
    qk_norm_for_text: bool = True  # The gen tower always has these norms.
    norm_topk_prob: bool = True
    action_gen: bool = False
    sound_gen: bool = False

    def __post_init__(self) -> None:
        if self.use_moe and (self.hidden_size % 8 or self.moe_intermediate_size % 8):
            raise HalationError(
                f"with experts, model.hidden_size ({self.hidden_size}) and model.moe_intermediate_size "
                f"({self.moe_intermediate_size}) must be multiples of 8, for the grouped matmul"
            )

    @property
    def rope_axes_dim(self) -> tuple[int, int, int]:
        """How many of a head's frequencies turn with time, height and width: 24, 20 and 20 of Cosmos3's 64."""
        spatial = self.head_dim // 2 * 20 // 64
        return self.head_dim // 2 - 2 * spatial, spatial, spatial

    @property
    def features(self) -> dict[str, int]:
        """The width of a token in each modality that the network has, in the order of a sample's tokens."""
        return {
            "vision": self.patch_features,
            **({"sound": self.sound_dim} if self.sound_gen else {}),
            **({"action": self.action_dim} if self.action_gen else {}),
        }


def choose_architecture(
    config: MoTConfig, facts: DataFacts, encoder: SampleEncoder, language_model: LanguageModel | None, channels: int
) -> Architecture:
    needed = encoder.text.vocab_size
    sizes = language_model.sizes if language_model else config.sizes | {"vocab_size": needed}
    if needed > sizes["vocab_size"]:
        raise HalationError(
            f"model.text_tokenizer {config.text_source} has {needed} tokens, but model.language_model "
            f"{config.language_model} embeds only {sizes['vocab_size']}; use the language model's own tokenizer"
        )
    return Architecture(
        **sizes,
        use_moe=bool(sizes.get("num_experts")),
        latent_patch_size=PATCH,
        latent_channel_size=channels,
        action_dim=config.action_dim,
        action_gen=bool(facts.action_mean),
        sound_dim=encoder.sound.features if encoder.sound else 0,
        sound_gen=encoder.sound is not None,
        predict_text_tokens=config.predict_text_tokens,
    )
