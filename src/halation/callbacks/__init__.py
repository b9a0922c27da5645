"""The built-in callbacks, and the base classes for one's own."""

from halation.callbacks.compile_tokenizer import AOTCompileTokenizer, CompileTokenizer
from halation.callbacks.dit_image_sample import DiTImageSampleCallback
from halation.callbacks.hardware import HardwareTarget
from halation.callbacks.mfu import MFUCallback
from halation.callbacks.video_preview import VideoPreviewCallback
from halation.training.hooks import Callback, EveryN

__all__ = [
    "AOTCompileTokenizer",
    "Callback",
    "CompileTokenizer",
    "DiTImageSampleCallback",
    "EveryN",
    "HardwareTarget",
    "MFUCallback",
    "VideoPreviewCallback",
]
