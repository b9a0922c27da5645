import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler

from halation.data.draws import draw
from halation.models import flow


def test_the_exact_velocity_carries_noise_to_a_gaussian():
    mean, std = 2.0, 0.5

    def velocity(x, sigma):
        variance = sigma**2 + ((1 - sigma) * std) ** 2
        return (sigma - (1 - sigma) * std**2) / variance * (x - (1 - sigma) * mean) - mean

    noise = torch.linspace(-2, 2, 9)
    torch.testing.assert_close(flow.integrate(velocity, noise, 2000, shift=3), mean + std * noise, atol=3e-3, rtol=0)


def test_noising_and_sampling_match_diffusers():
    scheduler = FlowMatchEulerDiscreteScheduler(shift=3)
    scheduler.set_timesteps(sigmas=[1, 0.75, 0.5, 0.25])
    clean, noise = torch.randn(4, 5), torch.randn(4, 5)
    noisy, target = flow.add_noise(clean, noise, scheduler.sigmas[:4])
    torch.testing.assert_close(noisy, scheduler.scale_noise(clean, scheduler.timesteps, noise))
    torch.testing.assert_close(noisy - scheduler.sigmas[:4, None] * target, clean)

    x = noise
    for timestep in scheduler.timesteps:
        x = scheduler.step(x.sin() * timestep / 1000, timestep, x).prev_sample
    torch.testing.assert_close(flow.integrate(lambda x, sigma: x.sin() * sigma[:, None], noise, 4, shift=3), x)


def test_noise_levels_are_logit_normal_and_shifted():
    logits = flow.logit_normal_sigma(draw(list(range(4000)), 1, [0] * 4000).levels, shift=torch.e).logit()
    assert (float(logits.mean()), float(logits.std())) == pytest.approx((1, 1), abs=0.05)
