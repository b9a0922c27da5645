"""The built-in model families. This table is the only place that names them outside their own folders."""

from typing import Any, NamedTuple


class Family(NamedTuple):
    title: str
    config: str  # its `ModelConfig`, named and not imported, so that this table needs no torch
    transformers: tuple[str, ...] = ()  # the classes in a published pipeline that it can start from
    trial: dict[str, Any] | None = None  # the keys of a tiny model, which `halation doctor` trains


FAMILIES = {
    "dit": Family("DiT", "halation.models.dit.DiTConfig", trial={"hidden_size": 64, "depth": 2, "num_heads": 2}),
    "mot": Family(
        "OmniMoT",
        "halation.models.mot.MoTConfig",
        ("Cosmos3OmniTransformer", "HalationOmniMoT"),
        # The heads are grouped and as wide as the published models', so that attention takes the same kernels.
        {"hidden_size": 64, "num_hidden_layers": 2, "intermediate_size": 64}
        | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128},
    ),
    "wan": Family("Wan", "halation.models.wan.WanConfig", ("WanTransformer3DModel",)),
}
DEFAULT_KIND = "dit"
CAUSAL_WAN = "halation.models.wan.causal.wrapper.CausalWan"
