"""FLOP formulas. They count matmuls and convs at two FLOPs a multiply-add, and attention as its full square."""

from halation.flops.dit import DiTShape, compute_dit_work
from halation.flops.omni_mot import (
    OmniMoTModelDescriptor,
    compute_omni_mot_flops_per_batch,
    get_omni_mot_model_descriptor,
)
from halation.flops.wan_vae import compute_wan_vae_encoder_flops
from halation.flops.work import Work

__all__ = [
    "DiTShape",
    "OmniMoTModelDescriptor",
    "Work",
    "compute_dit_work",
    "compute_omni_mot_flops_per_batch",
    "compute_wan_vae_encoder_flops",
    "get_omni_mot_model_descriptor",
]
