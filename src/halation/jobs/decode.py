"""Cached latents back into video or pictures."""

from collections import Counter
from pathlib import Path

from halation.data.cache import read_window
from halation.data.pixels import to_frames
from halation.devices import default_device
from halation.errors import HalationError
from halation.media import write_mp4, write_png
from halation.terminal import progress
from halation.tokenizer import load_tokenizer

_SUFFIXES = (".mp4", ".png")


def decode_latents(latents: Path, source: str, out: Path, window: int) -> list[Path]:
    """Gives the files written. In a folder they are named after their media, with the key too where names repeat."""
    entries = sorted(latents.glob("[!.]*.safetensors")) if latents.is_dir() else [latents]
    names_a_file = out.suffix.lower() in _SUFFIXES
    if not entries:
        raise HalationError(f"{latents} holds no .safetensors file; `halation encode` writes them")
    if names_a_file and len(entries) > 1:
        raise HalationError(f"{latents} holds {len(entries)} files, so --out must be a folder, not {out}")
    if out.suffix and not names_a_file and not out.is_dir() and not latents.is_dir():
        raise HalationError(f"--out {out} must end in .mp4 or .png, or be a folder")
    tokenizer = load_tokenizer(source, device=default_device())
    stems, written = Counter(entry.name.partition(".")[0] for entry in entries), []
    with progress("Decoding", len(entries)) as advance:
        for entry in entries:
            clip, about = read_window(entry, window, in_place=False)
            if about["tokenizer"] != tokenizer.fingerprint:
                raise HalationError(f"{entry} was encoded with other weights than those of {source}")
            stem, is_video = entry.name.partition(".")[0], clip.shape[1] > 1
            name = (stem if stems[stem] == 1 else entry.stem) + (".mp4" if is_video else ".png")
            written.append(target := out if names_a_file else out / name)
            if is_video and target.suffix.lower() == ".png":
                raise HalationError(f"{entry} is a video of {about['frames']} frames; name an .mp4 for --out")
            frames = to_frames(tokenizer.decode(clip[None])[0])
            if target.suffix.lower() == ".png":
                write_png(target, frames[0])
            else:
                write_mp4(target, frames, about["fps"] or 1)
            advance()
    return written
