import json
from functools import partial

import pytest
import torch
from models.mot.cases import MOE, build_model, inputs, step
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from halation import HalationError, load_tokenizer
from halation.flops import compute_omni_mot_flops_per_batch, get_omni_mot_model_descriptor

PACKS = [["picture"], ["clip"], ["song"], ["robot"], []]


def grouped_mm_flops(left, right, *others, out_shape, **options):
    """PyTorch has no formula for it. Each row meets one group's matrix; in a weight's gradient, one group's rows."""
    return 2 * left[0] * left[1] * right[-1]


def counted_step(model, names):
    counter = FlopCounterMode(display=False, custom_mapping={torch.ops.aten._grouped_mm: grouped_mm_flops})
    with sdpa_kernel(SDPBackend.MATH), counter:
        output, _ = step(model, *inputs(*names))
    return output, counter.get_total_flops()


@pytest.fixture
def build(tokenizer_path):
    return partial(build_model, load_tokenizer(tokenizer_path), tasks={"policy": 9, "text_to_video": 0.01})


@pytest.mark.parametrize("text", [{}, {"freeze_und": True}, {"predict_text_tokens": True}], ids=str)
@pytest.mark.parametrize("layers", [{}, MOE, MOE | {"decoder_sparse_step": 2}], ids=["dense", "moe", "mixed"])
def test_the_formula_equals_pytorchs_counter(build, layers, text):
    model = build(**layers, **text)
    for names in PACKS:
        output, counted = counted_step(model, names)
        assert output["work"].forward_flops + output["work"].backward_flops == counted
        tokens = [output[f"{kind}_token_length"] for kind in ("und", "vision", "action", "sound")]
        splits = {} if names else {key: output[key] for key in ("split_lens", "attn_modes")}
        flags = {"freeze_und": model.config.freeze_und, "action_gen": True, "sound_gen": True}
        assert compute_omni_mot_flops_per_batch(model.shape, 1, *tokens, **flags, **splits) == counted
    assert all(tokens)


@pytest.mark.parametrize("mode", ["selective", "full"])
@pytest.mark.parametrize(
    "keys", [{}, {"freeze_und": True}, MOE | {"mlp_only_layers": [1]}], ids=["dense", "frozen", "moe"]
)
def test_a_step_reports_what_checkpointing_repeats(build, keys, mode):
    output, counted = counted_step(build(activation_checkpointing={"mode": mode}, **keys), [])
    work = output["work"]
    assert work.forward_flops + work.backward_flops + work.recomputed_flops == counted
    assert (work.recomputed_flops > 0) == (mode == "full")


def test_cosmos_frameworks_figures(shared):
    cases = [json.loads(line) for line in (shared / "golden" / "omni_mot_flops.jsonl").read_text().splitlines()]
    ours = [
        compute_omni_mot_flops_per_batch(get_omni_mot_model_descriptor(**c["descriptor"]), **c["batch"]) for c in cases
    ]
    assert ours == pytest.approx([case["flops"] for case in cases], rel=0.02) and len(cases) == 7


def test_the_options_add_what_they_name():
    cfg = get_omni_mot_model_descriptor(8, 1, 2, 1, intermediate_size=16, vocab_size=10, predict_text_tokens=True)

    def flops(B=1, **options):
        return compute_omni_mot_flops_per_batch(cfg, B, 3, 5, 2, **{"backwardpass_ratio": 0, **options})

    token = 2 * (2 * 8 * 8 + 2 * 8 * 4 + 3 * 8 * 16)
    padded = {"split_lens": [3, 7, 4], "attn_modes": ["causal", "full", "causal"]}
    assert flops(3) == 3 * flops() == 3 * flops(**padded)
    assert flops(**padded, include_padding=True) - flops() == 4 * token + 4 * 8 * 4**2 + 4 * 2 * 8 * 10
    assert flops(use_activation_checkpointing=True) - flops() == 10 * token + 4 * 8 * (3**2 + 7 * 10)
    assert flops(action_gen=True) - flops() == 2 * 2 * 2 * 8 * 32
    assert flops() - flops(vision_gen=False) == 5 * 2 * 2 * 8 * 192
    assert flops(backwardpass_ratio=2) - flops() == 2 * (flops(backwardpass_ratio=1) - flops()) > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split_lens": [3, 5]}, "attn_modes must be"),
        ({"split_lens": [5, 3], "attn_modes": ["full", "causal"]}, "attn_modes must be"),
        ({"split_lens": [3, 6], "attn_modes": ["causal", "full"]}, "6 others, but the token counts give 3 and 5"),
        ({"sound_tokens": -1}, "0 or more"),
    ],
)
def test_counts_that_disagree_are_refused(options, message):
    with pytest.raises(HalationError, match=message):
        compute_omni_mot_flops_per_batch(get_omni_mot_model_descriptor(), 1, 3, 5, **options)
