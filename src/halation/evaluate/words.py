"""The measurements, in words."""

from typing import Any

from halation.evaluate.frechet import LEAST_ROWS


def describe(results: dict[str, Any]) -> str:
    lines = ["Step {step}, with the " + ("averaged" if results["ema"] else "live") + " weights"]
    lines += _of_the_data(results) if "held_out_loss" in results else []
    return "\n".join(lines + _of_the_policy(results)).format_map(results)


def _of_the_policy(results: dict[str, Any]) -> list[str]:
    lines = []
    if results.get("action_chunks"):
        lines += [
            "Action error on {action_chunks} held-out chunks, in standard deviations:",
            "  the policy:      {action_error:.3f} ({policy_steps} steps)",
            "  the mean action: {action_error_of_mean:.3f}",
            "  the last action: {action_error_of_last:.3f}",
        ]
    elif "action_chunks" in results:
        lines.append("Action error: none, as the run held out no chunk that follows an action (see data.held_out)")
    if "success_rate" in results:
        lines += [
            "Success in {env}: {success_rate:.0%} of {episodes} episodes, with seeds from {first_seed}",
            "  95% confidence interval: {success_interval[0]:.0%} to {success_interval[1]:.0%}",
            *(f"  {{videos[{place}]}}" for place in range(len(results["videos"]))),
        ]
    return lines


def _of_the_data(results: dict[str, Any]) -> list[str]:
    lines = []
    if results["held_out_loss"] is None:
        lines.append("Held-out loss: none, as the run held out no sample that can be read (see data.held_out)")
    else:
        lines.append("Held-out loss: {held_out_loss:.4f} (samples: {held_out_samples})")
    lines.append("Tokenizer PSNR: {tokenizer_psnr_db:.1f} dB (samples: {tokenizer_psnr_samples})")
    if results["features"] is None:
        lines.append("Fréchet distance on DINOv2 features: not measured")
    elif results["frechet_dinov2"] is None:
        lines.append(f"Fréchet distance on DINOv2 features: none, as it needs {2 * LEAST_ROWS} real samples or more")
    else:
        lines += [
            "Fréchet distance on DINOv2 features ({features}), with {samples} samples in each set:",
            "  generated against real: {frechet_dinov2:.1f} (guidance {cfg_scale:g}, {num_steps} steps, seed {seed})",
            "  real against real:      {frechet_dinov2_floor:.1f} (the floor at this count)",
        ]
        if results["frames_per_clip"] > 1:
            lines.append("  Each clip gives {frames_per_clip} frames spread through it, so this sees no motion.")
    if results.get("frechet_motion") is not None:
        lines += [
            "Fréchet distance on the motion of the clips among {samples} samples in each set:",
            "  generated against real: {frechet_motion:.3f} (guidance {cfg_scale:g}, {num_steps} steps, seed {seed})",
            "  real against real:      {frechet_motion_floor:.3f} (the floor at this count)",
        ]
    return lines
