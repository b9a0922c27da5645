"""An OmniMoT as diffusers' Cosmos3OmniTransformer, with its inputs laid out by diffusers' own pipeline."""

from types import SimpleNamespace

import torch
from diffusers import Cosmos3OmniPipeline, Cosmos3OmniTransformer

SIZES = "hidden_size num_hidden_layers num_attention_heads num_key_value_heads head_dim intermediate_size vocab_size"
OTHERS = "rope_theta rope_axes_dim rms_norm_eps qk_norm_for_text action_gen action_dim sound_gen sound_dim"


def as_diffusers(network):
    shape = network.shape
    theirs = Cosmos3OmniTransformer(
        latent_channel=shape.latent_channel_size,
        patch_latent_dim=shape.patch_features,
        **{key: getattr(shape, key) for key in f"{SIZES} {OTHERS}".split()},
    )
    theirs.load_state_dict({name.replace("blocks.", "layers."): value for name, value in network.state_dict().items()})
    return theirs.to(network.proj_in.weight.device)


def diffusers_layout(theirs, text, latents, fps, given_frames, sound=None, actions=None, action_fps=None, given=False):
    """The arguments that do not change with the noise, for latents [C,T,H,W], sound [D,N] and actions [N,D]."""
    pipeline, device = SimpleNamespace(transformer=theirs, vae_scale_factor_temporal=4), latents.device
    layout = Cosmos3OmniPipeline._prepare_text_segment(pipeline, list(text), device)
    offset, positions = layout.pop("vision_start_temporal_offset"), [layout.pop("text_mrope_ids")]

    def append(modality, prepare, *arguments, **options):
        start = sum(part.shape[1] for part in positions)
        segment = prepare(pipeline, *arguments, mrope_offset=offset, curr=start, device=device, **options)
        positions.append(segment.pop(f"{modality}_mrope_ids"))
        layout.update({key: value for key, value in segment.items() if not isinstance(value, int)})

    clean = {"vision_fps": fps, "condition_frame_indexes": list(range(given_frames))}
    append("vision", Cosmos3OmniPipeline._prepare_vision_segment, latents[None], False, **clean)
    if sound is not None:
        append("sound", Cosmos3OmniPipeline._prepare_sound_segment, sound, sound_fps=25.0)
    if actions is not None:
        steps = list(range(len(actions) if given else 0))
        append("action", Cosmos3OmniPipeline._prepare_action_segment, actions, steps, action_fps=action_fps)
    position_ids = torch.cat(positions, dim=1)
    return layout | {"position_ids": position_ids, "sequence_length": position_ids.shape[1]}


def diffusers_velocities(theirs, layout, values, sigma, embodiment=0):
    """`values` and the result are by modality, in the shapes of `diffusers_layout`."""
    inputs = {"action_domain_ids": [torch.tensor([embodiment], device=values["vision"].device)]}
    for name, value in values.items():
        inputs[f"{name}_tokens"] = [value[None] if name == "vision" else value]
        inputs[f"{name}_timesteps"] = (1000 * sigma).expand(len(layout[f"{name}_mse_loss_indexes"]))
    vision, sound, action = theirs(**layout, **inputs, return_dict=False)
    found = {"vision": vision[0], "sound": sound, "action": action}
    return {name: found[name][0] for name in values}
