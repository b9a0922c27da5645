"""The TF32 guard and the check for a toolkit. Both only read settings, so a CPU build can run them for CUDA."""

import subprocess
import sys

import pytest
import torch
from torch.utils import cpp_extension

from halation import HalationError, devices

GUARDED = """
import torch
from halation.devices import without_tf32
backends = torch.backends
{setting}
before = backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision
with without_tf32(torch.device("cuda")):
    assert backends.cudnn.conv.fp32_precision != "tf32"
    assert backends.cuda.matmul.fp32_precision == before[1]
    if {exports}:  # as compiling ahead of time does, which reads the older flag
        torch.export.export(torch.nn.SiLU(), (torch.ones(2),))
        assert backends.cudnn.conv.fp32_precision != "tf32"
assert (backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision) == before
"""


@pytest.mark.parametrize(
    "setting",
    ["", "backends.fp32_precision = 'ieee'", "backends.fp32_precision = 'tf32'", "backends.cudnn.allow_tf32 = False"],
)
def test_convs_leave_tf32_and_the_callers_setting_comes_back(setting):
    program = GUARDED.format(setting=setting, exports=not setting)
    result = subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_only_compiling_ahead_of_time_needs_the_cuda_toolkit(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "find_spec", lambda name: object())  # as if Triton were installed
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(tmp_path))
    cuda = torch.device("cuda")
    assert devices.missing_for_compile(cuda) is None
    with pytest.raises(HalationError, match=r"the callback needs the CUDA toolkit .* CUDA_HOME"):
        devices.require_compiler(cuda, "the callback", ahead=True)
    (tmp_path / "include").mkdir()
    assert devices.missing_for_compile(cuda, ahead=True) is None
